import math

import pytest
import torch
from language.harness import assert_equal, refused, run

import torch_tilescale as ts
import torch_tilescale.language as T

UNARY = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf sin cos tan asin acos atan sinh cosh
tanh sigmoid floor ceil trunc round abs isnan isinf isfinite"""
FLOATS = {name: (getattr(T, name), getattr(torch, name)) for name in UNARY.split()}
FLOATS |= {
    "exp10": (T.exp10, lambda x: 10**x),
    "cube": (lambda x: x**3, lambda x: x**3),
    "pow": (lambda x: T.pow(x, 1.5), lambda x: x**1.5),
    "power of": (lambda x: 3**x, lambda x: 3**x),
    "atan2": (lambda x: T.atan2(x, 2), lambda x: torch.atan2(x, x.new_tensor(2))),
    "fmod": (lambda x: T.fmod(x, 2), lambda x: torch.fmod(x, 2)),
    "copysign": (lambda x: T.copysign(2, x + 1), lambda x: x.new_tensor(2).copysign(x + 1)),
    "clamp": (lambda x: T.clamp(x, -1, 2), lambda x: x.nan_to_num(-1).clamp(-1, 2)),
}


def _each(functions, x, y):
    for row, function in enumerate(functions):
        y(row).store(function(x))


def _table(functions, x, dtype, device):
    """Each function of each number. The program's own names must not hide C's."""

    @T.prim_func
    def table(sin: T.Tensor(len(x), x.dtype), floorf: T.Tensor((len(functions), len(x)), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(len(x)):
                _each(functions, sin[i], lambda row: floorf[row, i])  # noqa: B023

    y = torch.zeros(len(functions), len(x), dtype=dtype)
    assert run(table, device, x, y).get_cubin()
    return y


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_functions_of_floats(device, dtype):
    x = torch.tensor([0, 0.5, -0.75, 1.5, 2.5, -3.5, 7.25, math.inf, math.nan], dtype=dtype)
    x[-1] = x[-1].abs()
    results = _table([ours for ours, _ in FLOATS.values()], x, dtype, device)
    actual = dict(zip(FLOATS, results, strict=True))
    expected = {name: theirs(x.double()).to(dtype) for name, (_, theirs) in FLOATS.items()}
    actual["copysign"][-1] = expected["copysign"][-1]  # A NaN's sign is not kept.
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_functions_of_integers(device):
    x = torch.tensor([0, 1, -1, 7, -7, 1000], dtype=torch.int32)
    cases = [
        (T.abs, x.abs()),
        (T.floor, x),
        (lambda n: n**2, x * x),
        (lambda n: T.floordiv(n, 3), x // 3),
        (lambda n: T.floormod(n, 3), x % 3),
        (lambda n: T.shift_right(T.shift_left(n, 4), 1), x * 8),
        (lambda n: T.bitwise_xor(T.bitwise_or(T.bitwise_and(n, 6), 1), 9), (x & 6 | 1) ^ 9),
        (T.bitwise_not, ~x),
        (lambda n: T.Cast(T.int8, n), x.char()),
        (lambda n: T.reinterpret(T.float32(n), T.int32), x.float().view(torch.int32)),
        (lambda n: T.reinterpret("int16", T.float16(n)), x.half().view(torch.int16)),
        (lambda n: T.reinterpret(T.uint16(n & 7) << 7 | 0x4000, T.bfloat16), 2 << (x & 7)),
        (lambda n: T.reinterpret(T.float8_e5m2(n & 1), T.uint8), (x & 1) * 0x3C),
    ]
    results = _table([ours for ours, _ in cases], x, torch.int32, device)
    assert_equal(results, torch.stack([expected.int() for _, expected in cases]))


def test_limits_of_types(device):
    types = [torch.float8_e4m3fn, torch.float8_e5m2, torch.half, torch.bfloat16, torch.float]
    types += [torch.double, torch.int8, torch.uint8, torch.int32]
    limits = [lambda _, f=f, t=t: f(t) for t in types for f in (T.min_value, T.max_value)]
    facts = [(torch.finfo if t.is_floating_point else torch.iinfo)(t) for t in types]
    expected = [[limit] for fact in facts for limit in (fact.min, fact.max)]
    assert_equal(_table(limits, torch.zeros(1), torch.float64, device), expected)


def test_a_macro_assigns_through_references(device):
    @T.macro
    def bump(place: T.Ref, counter: "T.Ref", by):
        counter += 1
        place = place + by
        by = 0

    @T.prim_func
    def kernel(X: T.Tensor(3, T.int32)):
        with T.Kernel(1):
            at = T.alloc_var(T.int32, 1)
            bump(X[at], at, by=at)
            X[2] = at

    x = torch.tensor([10, 20, 30], dtype=torch.int32)
    run(kernel, device, x)
    assert x.tolist() == [10, 21, 2]


def test_threads_in_several_dimensions(device):
    @T.prim_func
    def number(Y: T.Tensor((2, 3, 16), T.int32)):
        with T.Kernel(1, threads=(16, 3, 2)):
            x, y, z = map(T.get_thread_binding, range(3))
            T.atomic_add(Y[z, y, x], z * 48 + y * 16 + x)

    y = torch.zeros(2, 3, 16, dtype=torch.int32)
    run(number, device, y)
    assert_equal(y.flatten(), torch.arange(96))


def test_hints_change_nothing():
    def source(hinted):
        @T.prim_func
        def kernel(X: T.Tensor((256, 64)), Y: T.Tensor((256, 64))):
            with T.Kernel(1):
                tile = T.alloc_shared((64, 64), T.float, scope="shared" if hinted else "shared.dyn")
                if hinted:
                    T.use_swizzle(8, order="column")
                    T.assume(X[0, 0] > 0)
                    T.disable_warp_group_reg_alloc()
                for k in T.Pipelined(4, num_stages=2, stage=[0, 1] if hinted else None):
                    T.copy(X[k * 64, 0], tile, eviction_policy="evict_first" if hinted else None)
                    T.copy(tile, Y[k * 64, 0])

        return ts.compile(kernel).get_kernel_source()

    assert source(True) == source(False)


def test_a_missing_name_is_named():
    with refused("(?s)no T.alloc_tmem.*Blackwell"):
        T.alloc_tmem((128, 128), T.float32)  # here
    with refused("(?s)no T.reduce_summ.*Did you mean T.reduce_sum"):
        T.reduce_summ()  # here
    assert not hasattr(T, "rng_rand")
