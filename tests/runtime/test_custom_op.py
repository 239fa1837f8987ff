"""A user's kernel as a torch op."""

import io

import pytest
import torch
from distributed import peer_programs

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale import ArgumentError


def product_backward(ctx, grad):
    x, y, factor, *_ = ctx.inputs
    return product(grad, y, factor), product(grad, x, factor)


@ts.custom_op("tests::product", backward=product_backward)
@ts.jit
def product(x, y, factor: T.float32 = 1.0, block=32, dtype=T.float32, mode="plain", pad=(1, 2)):
    rows, width = T.dynamic("rows"), T.const("width")
    x: T.Tensor((rows, width))
    y: T.Tensor((rows, width))
    out = T.empty((rows, width), dtype)
    with T.Kernel(T.ceildiv(rows, block)) as b:
        for i, j in T.Parallel(block, width):
            out[b * block + i, j] = factor * x[b * block + i, j] * y[b * block + i, j]
    return out


@ts.custom_op("tests::count")
def count(x, total, steps, bias=None):
    n = T.dynamic("n")
    steps: T.int32
    x: T.Tensor(n)
    total: T.Tensor(n)
    if bias is not None:
        bias: T.Tensor(n)
    before, ramp = T.empty(n), T.empty(steps, dtype=T.int32)
    with T.Kernel(n, threads=32) as i:
        for _ in T.Parallel(1):
            before[i] = total[i]
            total[i] += x[i] if bias is None else x[i] + bias[i]
    with T.Kernel(steps, threads=32) as i:
        ramp[i] = i
    return before, ramp


def pair(rows, device="cpu"):
    return [torch.randn(rows, 8, device=device, requires_grad=True) for _ in range(2)]


def test_the_schema_comes_from_the_program():
    assert str(torch.ops.tests.product.default._schema) == (
        "tests::product(Tensor x, Tensor y, float factor=1., int block=32, ScalarType dtype=6, "
        'str mode="plain", int[] pad=[1, 2]) -> Tensor'
    )
    assert str(torch.ops.tests.count.default._schema) == (
        "tests::count(Tensor x, Tensor(a1!) total, SymInt steps, Tensor? bias=None) -> "
        "(Tensor, Tensor)"
    )


def test_opcheck(device):
    torch.library.opcheck(product, (*pair(5, device), 2.0))
    x, total = torch.randn(2, 4, device=device)
    torch.library.opcheck(count, (x.clone(), total.clone(), 3))


def test_values_and_gradients(device):
    x, y = pair(40, device)
    product(x, y, 3.0).sum().backward()  # That gradient has strides of 0.
    torch.testing.assert_close((x.grad, y.grad), (3 * y, 3 * x))
    assert torch.equal(product(x, y, dtype=torch.float16), (x * y).half())
    assert product(x.to("meta"), y.to("meta")).shape == (40, 8)


@pytest.mark.parametrize("backend", ["aot_eager", "tilescale"])
def test_one_graph_serves_every_length(device, backend):
    def step(x, y, total):
        before, ramp = count(y.detach()[:, 0], total, x.shape[0] + 1)
        return product(x, y).sum() + before.sum() + ramp.sum()

    torch._dynamo.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for rows, stance in ((5, "default"), (37, "fail_on_recompile")):
        (x, y), total = pair(rows, device), torch.ones(rows, device=device)
        with torch.compiler.set_stance(stance):
            loss = compiled(x, y, total)
        loss.backward()
        torch.testing.assert_close(loss, (x * y).sum() + rows + rows * (rows + 1) / 2)
        torch.testing.assert_close((total, x.grad), (1 + y[:, 0], y))


def test_export_with_a_dynamic_size():
    class Model(torch.nn.Module):
        def forward(self, x, y):
            return product(x, y, 0.5) + 1

    rows = {0: torch.export.Dim("rows")}
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (*pair(5),), dynamic_shapes=(rows, rows)), saved)
    x, y = pair(70)
    torch.testing.assert_close(torch.export.load(saved).module()(x, y), x * y / 2 + 1)


def test_a_size_that_depends_on_data():
    def positives(x):
        kept = x[x[:, 0] > 0]
        return product(kept, kept)

    x = torch.randn(9, 8)
    compiled = torch.compile(positives, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), x[x[:, 0] > 0] ** 2)


def test_a_kernel_that_is_no_op_breaks_the_graph_and_still_runs():
    x, y = (tensor.detach() for tensor in pair(3))
    jitted = ts.jit(double)
    compiled = torch.compile(lambda x: jitted(x + y) + 1, backend="eager")
    torch.testing.assert_close(compiled(x), 2 * (x + y) + 1)
    for kernel in (jitted, jitted.compile(x)):
        with pytest.raises(RuntimeError, match=r"see torch_tilescale\.custom_op"):
            torch.compile(lambda f, x: f(x), backend="eager", fullgraph=True)(kernel, x)


def double(x, block=4):
    rows, width = T.const("rows, width")
    x: T.Tensor((rows, width))
    out = T.empty((rows, width))
    with T.Kernel(T.ceildiv(rows, block)) as b:
        for i, j in T.Parallel(block, width):
            out[b * block + i, j] = 2 * x[b * block + i, j]
    return out


def test_a_constant_gets_a_graph_for_each_value():
    op = ts.custom_op("tests::double")(double)
    compiled = torch.compile(lambda x: op(x) + 1, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (torch.randn(3, 8), torch.randn(5, 4)):
        torch.testing.assert_close(compiled(x), 2 * x + 1)


def test_a_prim_func_a_kernel_and_a_tuned_function_can_be_ops(device):
    @T.prim_func
    def twice(x: T.Tensor((3, 8)), out: T.Tensor((3, 8))):
        with T.Kernel(1):
            for i, j in T.Parallel(3, 8):
                out[i, j] = 2 * x[i, j]

    tuned = ts.autotune(configs=[{"block": 2}, {"block": 8}], warmup=0, rep=0)(ts.jit(double))
    own_context = {
        "backward": lambda ctx, grad: grad * 2,
        "setup_context": lambda ctx, inputs, output: None,
    }
    for op in (
        ts.custom_op("tests::twice", out_idx=-1, **own_context)(twice),
        ts.custom_op("tests::compiled", **own_context)(ts.compile(twice, 1)),
        ts.custom_op("tests::tuned", **own_context)(tuned),
    ):
        x, _ = pair(3, device)
        assert torch.equal(op(x), 2 * x)
        assert torch.equal(*torch.autograd.grad(op(x).sum(), x), torch.full_like(x, 2))
    out = torch.empty(3, 8, device=device)
    assert ts.custom_op("tests::into")(twice)(x.detach(), out) is None
    assert torch.equal(out, 2 * x)


def test_what_torch_cannot_be_told_is_refused():
    def sometimes(x, clear=False, size=4):
        n = T.const("n")
        assert n < 100
        x: T.Tensor(n)
        out = T.empty(n)
        with T.Kernel(1):
            for i in T.Parallel(n):
                (x if clear else out)[i] = 0
        return out if size else x

    def untyped(x, block):
        x: T.Tensor(4)

    small = {"n": 8}
    for name, options, function, message in [
        ("norm", {}, double, "it must be like 'mylib::norm'"),
        ("tests::a", {}, untyped, r"pass example=\{'block': ...\}"),
        ("tests::a", {}, lambda: None, "Call it, and pass that kernel"),
        ("tests::a", {}, 3, "it needs a kernel or a tile program"),
        ("tests::a", {"out_idx": 0}, ts.jit(double), "give out_idx to the `jit`"),
        ("tests::a", {"example": small | {"size": 0}}, sometimes, "returns x, which shares memory"),
        ("tests::a", {"example": small | {"size": print}}, sometimes, "must be a number"),
        (
            "tests::a",
            {"example": small | {"clear": True}, "backward": print},
            sometimes,
            "writes its argument x",
        ),
    ]:
        with pytest.raises(ArgumentError, match=message):
            ts.custom_op(name, **options)(function)
    with pytest.raises(AssertionError, match=r"with 256 for each T\.const"):
        ts.custom_op("tests::a")(sometimes)
    op = ts.custom_op("tests::sometimes", example=small)(sometimes)
    for device in ("cpu", "meta"):
        with pytest.raises(ArgumentError, match="writes x, but its schema is"):
            op(torch.ones(5, device=device), True)
        with pytest.raises(ArgumentError, match=r"y has shape \(2, 8\)"):
            product(torch.ones(3, 8, device=device), torch.ones(2, 8, device=device))
        with pytest.raises(ArgumentError, match="y is float64"):
            product(torch.ones(3, 8, device=device), torch.ones(3, 8, device=device).double())


@pytest.mark.gpu
def test_cuda_graphs_replay_the_op():
    x, y = (tensor.detach() for tensor in pair(100, "cuda"))
    product(x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = product(x, y)
    compiled = torch.compile(lambda x: product(x, y) + 1, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(out, x * y)
        torch.testing.assert_close(compiled(x), x * y + 1)


def test_compile_time_arguments_keep_their_python_types():
    @ts.custom_op("tests::kinds")
    def kinds(x, pad=(0, 0), theirs=torch.float32, ours=T.float32):
        x: T.Tensor(1)
        out = T.empty(1)
        matches = (pad == (1, 2)) + (theirs == torch.float16) + (ours == T.float16)
        with T.Kernel(1, threads=32):
            T.fill(out, matches)
        return out

    assert kinds(torch.zeros(1), (1, 2), torch.float16, torch.float16) == 3


def test_an_inbox_that_peers_fill_is_declared_as_mutated():
    ts.custom_op("tests::gathers", out_idx=-1)(peer_programs.square_of_a_peers())
    assert "(Tensor X, Tensor(a1!) inbox)" in str(torch.ops.tests.gathers.default._schema)
