"""`autotune`, the profiler and the kernel's other methods."""

import pytest
import torch

import torch_tilescale as ts
import torch_tilescale.language as T
from torch_tilescale import ArgumentError
from torch_tilescale.autotuner import AutoTuner, set_autotune_inputs
from torch_tilescale.profiler import do_bench
from torch_tilescale.runtime import trials, tuning
from torch_tilescale.utils.tensor import torch_assert_close

QUICK = {"warmup": 0, "rep": 0}


def program(n=16, block=4, factor=2):
    assert n % block == 0

    @T.prim_func
    def scale(x: T.Tensor(n), out: T.Tensor(n)):
        with T.Kernel(n // block) as b:
            tile = T.alloc_shared(block if block > 1 else 1 << 18, T.float32)
            T.copy(x[b * block], tile)
            for i in T.Parallel(block):
                out[b * block + i] = factor * tile[i]

    return scale


def accumulate(x, total, block=None):
    n = T.dynamic("n")
    x: T.Tensor(n)
    total: T.Tensor(n)
    with T.Kernel(T.ceildiv(n, block)) as b:
        for i in T.Parallel(block):
            total[b * block + i] += x[b * block + i]


def test_configs_that_are_refused_or_wrong_give_way():
    configs = [{"block": 3}, {"block": 1}, {"block": 8, "factor": 3}, {"block": 4}]
    mark = ts.autotune(configs=configs, ref_prog=lambda x: 2 * x, timeout=5, **QUICK)
    tuned = mark(ts.jit(program, out_idx=1))
    kernel = tuned(16)
    assert kernel.config == {"block": 4} and kernel.latency > 0 and kernel.ref_latency > 0
    assert tuned(16) is tuned.compile(16) is kernel
    assert tuned(16, block=4).config is None and tuned(16, 8).config is None
    with pytest.raises(AssertionError, match="No config agrees"):
        ts.autotune(configs=configs[2:3], ref_prog=lambda x: x)(ts.jit(program, out_idx=1))(16)
    with pytest.raises(ts.ResourceError):
        ts.autotune(configs=configs[1:2])(ts.jit(program))(16)


def test_the_fastest_wins(monkeypatch):
    trial, kernels = trials.Trial(), [ts.compile(program(block=n)) for n in (2, 4, 8)]
    times = dict(zip(kernels, (3.0, 1.0, 2.0), strict=True))
    monkeypatch.setattr(trials.Trial, "_time", lambda self, kernel, *_: times[kernel])
    candidates = (({}, kernel) for kernel in kernels)
    assert trial._fastest(candidates, lambda *_: [], on_gpu=True) == (1, 1.0, None)


def test_tuning_leaves_the_callers_tensors_alone_and_serves_close_sizes(device):
    seen = []

    def reference(x, total):
        seen.append(len(x))
        total += x

    configs = lambda x, total: [{"block": 8}, {"block": 16}]  # noqa: E731
    tuned = ts.autotune(configs=configs, ref_prog=reference, **QUICK)(ts.jit(accumulate))
    for n in (30, 31, 32, 100):
        x, total = torch.randn(n, device=device), torch.ones(n, device=device)
        tuned(x, total)
        assert torch.equal(total, x + 1)
    assert set(seen) == {30, 100}


def test_run_time_sizes_need_given_inputs():
    def make(**options):
        return ts.autotune(configs=[{"block": 8}], **QUICK, **options)(ts.jit(accumulate))

    with pytest.raises(ArgumentError, match="x has a run-time size"):
        make().compile()
    with set_autotune_inputs(torch.ones(5), torch.ones(5)):
        assert make().compile().config == {"block": 8}
    supply = lambda params: [torch.ones(5, dtype=p.dtype) for p in params]  # noqa: E731
    assert make(supply_prog=supply).compile().latency > 0


def test_the_tuner_as_an_object_with_pass_configs_of_a_configs_own():
    configs = [{"block": 4, "pass_configs": {ts.PassConfigKey.TL_DISABLE_TMA_LOWER: True}}]
    tuner = AutoTuner.from_kernel(program, configs).set_compile_args(out_idx=[-1], target="auto")
    result = tuner.set_profile_args(supply_type=ts.TensorSupplyType.Integer).run(**QUICK)
    assert result.config == configs[0] and result.ref_latency is None
    assert "tma" not in result.kernel.get_kernel_source()
    assert result.kernel(torch.ones(16)).tolist() == [2.0] * 16


def test_bad_tuning_options_are_refused():
    for call, message in [
        (lambda: ts.autotune(configs=[]), "list of one or more dicts"),
        (lambda: ts.autotune(configs=[{}], repeats=3), "no option repeats"),
        (lambda: ts.autotune(configs=[{}])(program), "must stand above `jit`"),
        (lambda: do_bench(print, backend="nsight"), "the backends are"),
        (
            lambda: ts.compile(program(), compile_flags="-DX=1"),
            "has '-DX=1', which TileScale cannot",
        ),
        (lambda: ts.compile(program(), compile_flags="--ptxas-options=-v,--fmad=false"), "cannot"),
        (
            AutoTuner(ts.jit(program), [{}]).set_compile_args(out_idx=1).run,
            "so out_idx cannot apply",
        ),
        (lambda: ts.compile(program(), execution_backend="metal"), "no execution_backend 'metal'"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            call()


def test_the_profiler_checks_against_a_reference():
    profiler = ts.compile(program(), out_idx=1).get_profiler(ts.TensorSupplyType.One)
    assert profiler.run_once().tolist() == [2.0] * 16
    profiler.assert_allclose(lambda x: 2 * x)
    with pytest.raises(
        AssertionError, match=r"16 of 16 .* the kernel has 2.0 and the reference has 3"
    ):
        profiler.assert_allclose(lambda x: 3 * x)
    in_place = ts.compile(program()).get_profiler()
    in_place.assert_allclose(lambda x, out: 2 * x)
    with pytest.raises(AssertionError, match="differ"):
        in_place.assert_allclose(lambda x, out: None)


def test_a_share_of_elements_may_differ_and_nan_differs_from_a_number():
    a, b = torch.zeros(100), torch.zeros(100, dtype=torch.bfloat16)
    a[7] = torch.nan
    torch_assert_close(a, b, max_mismatched_ratio=0.01)
    with pytest.raises(AssertionError, match=r"1 of 100 .* At \(7,\)"):
        torch_assert_close(a, b)
    with pytest.raises(AssertionError, match="Shapes differ"):
        torch_assert_close(b, b[:1])


def test_do_bench_counts_and_summarizes():
    calls = []
    times = do_bench(lambda: calls.append(1), _n_warmup=2, _n_repeat=30, return_mode="all")
    assert len(times) == 30 and len(calls) > 32
    low, high = do_bench(lambda: None, 0, 1, quantiles=[0.1, 0.9])
    assert 0 <= low <= high


@pytest.mark.gpu
def test_the_timers_agree():
    x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    times = [do_bench(lambda: x @ x, backend=name) for name in ("event", "cupti", "cudagraph")]
    assert min(times) > 0.1 and max(times) < 1.3 * min(times)


def test_a_later_launch_is_timed_on_what_the_earlier_left(monkeypatch):
    @ts.jit(autotune=True)
    def twice(out):
        out: T.Tensor(4)
        between = T.alloc_global(4)
        with T.Kernel(1):
            T.fill(between, 7)
        with T.Kernel(1):
            T.copy(between, out)

    seen = []

    def measure(family, default, sizes, device, values, count):
        seen.append(values()[1].tolist())
        return family.executable_of(default)

    monkeypatch.setattr(tuning, "measured_choice", measure)
    twice(out := torch.zeros(4))
    assert seen[1] == out.tolist() == [7] * 4


def test_every_config_is_built_for_a_gpu_before_timing():
    candidates = [({}, ts.compile(program(block=n))) for n in (2, 4)]
    assert trials._with_cubins(iter(candidates), 2, torch.device("cuda", 0)) == candidates


def test_a_tuned_function_can_be_explained():
    tuned = ts.autotune(configs=[{"block": 8}], **QUICK)(ts.jit(accumulate))
    assert len(ts.explain(tuned, torch.ones(5), torch.ones(5)).kernels) == 1


def test_made_up_inputs_ignore_the_default_dtype():
    torch.set_default_dtype(torch.bfloat16)
    try:
        found = ts.compile(program(), out_idx=1).get_profiler().run_once()
    finally:
        torch.set_default_dtype(torch.float32)
    assert not torch.equal(found, found.bfloat16().float())


def test_exports(tmp_path):
    flags = ["-O3", "-DNDEBUG", "--ptxas-options=-v,--register-usage-level=10"]
    kernel = ts.compile(program(), compile_flags=flags, execution_backend="cython")
    kernel.export_sources(tmp_path / "new/kernel.cu", tmp_path / "host.cu")
    kernel.export_ptx(tmp_path / "kernel.ptx")
    assert (tmp_path / "new/kernel.cu").read_text() == ts.lower(program()).kernel_source
    assert "scale_kernel<<<4, " in (tmp_path / "host.cu").read_text()
    assert ".entry scale_kernel(" in (tmp_path / "kernel.ptx").read_text()
