"""The benchmarks' logic, on small problems and with a made-up clock."""

import itertools
import json
import textwrap

import pytest
import torch
from transformers import CompileConfig, GPT2Config, LlamaConfig

from benchmarks import __main__ as command
from benchmarks import memory, report, timing
from benchmarks.checks import check
from benchmarks.groups import (
    build,
    cold,
    gemm,
    generate,
    host,
    linear_loss,
    model_memory,
    models,
    unaligned,
)
from benchmarks.results import Group, Result


@pytest.fixture
def clock(monkeypatch):
    """Our contenders take 2 µs and every peer 3 µs."""

    def compare(contenders, rounds):
        ours = ("TileScale", "direct op", "backend")
        return {name: 2.0 if name in ours else 3.0 for name in contenders}

    monkeypatch.setattr(timing, "compare", compare)
    monkeypatch.setattr(timing, "compare_host", compare)
    monkeypatch.setenv("TILESCALE_EMULATE", "1")
    torch.compiler.reset()


def test_compare_rotates_the_order_and_takes_medians(monkeypatch):
    order, times = [], {"a": iter([1, 50, 3]), "b": iter([7, 5, 6])}

    def time_call(call, pause):
        order.append(call())
        return next(times[order[-1]]), True

    monkeypatch.setattr(timing, "_warm_up", lambda call: 1.0)
    monkeypatch.setattr(timing, "_time_call", time_call)
    assert timing.compare({"a": lambda: "a", "b": lambda: "b"}, 3) == {"a": 3, "b": 6}
    assert sorted(a + b for a, b in zip(order[::2], order[1::2], strict=True)) == ["ab", "ab", "ba"]


@pytest.mark.parametrize("contenders", [2, 3, 4])
@pytest.mark.parametrize("phase", range(4))
def test_a_delay_that_recurs_falls_on_no_one_contender(monkeypatch, contenders, phase):
    calls, names = itertools.count(phase), "abcd"[:contenders]
    monkeypatch.setattr(timing, "_warm_up", lambda call: 1.0)
    monkeypatch.setattr(timing, "_time_call", lambda *_: (8 + (next(calls) % 4 == 0), True))
    assert timing.compare(dict.fromkeys(names), 400) == dict.fromkeys(names, 8)


def test_compare_drops_a_time_that_includes_the_host_unless_it_always_does(monkeypatch):
    monkeypatch.setattr(timing, "_warm_up", lambda call: 1.0)
    monkeypatch.setattr(
        timing, "_time_call", lambda call, pause: (5, True) if pause >= call() else (9, False)
    )
    with pytest.warns(UserWarning, match="blocking waits for the GPU") as warned:
        times = timing.compare({"slow": lambda: 4, "blocking": lambda: float("inf")}, 3)
    assert times == {"slow": 5, "blocking": 9}
    assert len(warned) == 1


@pytest.mark.gpu
def test_compare_measures_the_gpu_and_not_the_host():
    def pause(cycles, spins):
        sum(range(spins))
        torch.cuda._sleep(cycles)

    contenders = {"short": lambda: pause(200_000, 100_000), "long": lambda: pause(600_000, 0)}
    times = timing.compare(contenders, 5)
    assert 2.5 < times["long"] / times["short"] < 3.5


@pytest.mark.parametrize(
    "wrong", [torch.tensor([1.0, 2.1]), torch.tensor([1.0, torch.nan]), torch.ones(3)]
)
def test_a_wrong_result_is_refused(wrong):
    with pytest.raises(AssertionError, match="the contender"):
        check("the contender", wrong, torch.tensor([1.0, 2.0]), 2**-7)


def test_work_left_to_torch_gives_no_figure():
    group = Group(
        "g",
        [
            Result("win", "µs", 1, {"eager": 9, "Inductor": 4}),
            Result("loss", "µs", 4, {"eager": 1}, taken=2, left=1),
            Result("left", "µs", 1, {"eager": 100}, taken=0, left=3),
        ],
    )
    assert (group.ratios, group.geometric_mean) == ([4, 0.25], pytest.approx(1))
    *_, loss, left, summary = report.table(group).splitlines()
    assert loss.endswith("products: 2 taken, 1 left")
    assert left.endswith("left to torch")
    assert summary == "geometric mean 1.000×, minimum 0.250×"


@pytest.mark.parametrize("layout", ["nt", "nn", "tn"])
def test_gemm_group(layout, clock):
    (result,) = gemm.measure("case", layout, 40, 72, 48, device="cpu")
    assert (result.ratio, list(result.peers)) == (1.5, ["cuBLAS"])
    a, b = gemm.operands(layout, 40, 72, 48, "cpu")
    assert [not t.is_contiguous() for t in (a, b)] == [letter == "t" for letter in layout]


def test_unaligned_group(clock):
    results = unaligned.measure("case", 40, 71, 48, device="cpu")
    assert [(r.case, r.taken, r.left, r.ratio) for r in results] == [
        ("case, direct op", 1, 0, 1.5),
        ("case, backend", 1, 0, 1.5),
    ]


@pytest.mark.parametrize("case", host.CASES)
def test_host_group(case, clock):
    (result,) = host.CASES[case](case, device="cpu")
    assert result.note == "0.67 times torch.mm's"


def small_gpt2():
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    config = GPT2Config(n_layer=1, n_embd=64, n_head=2, use_cache=False, **no_dropout)
    return models.Workload(config, 2, 16, training=True)


def test_models_group(clock):
    (result,) = models.measure("case", small_gpt2(), device="cpu")
    assert (result.taken, result.left, list(result.peers)) == (12, 0, ["Inductor", "eager"])
    assert result.note == "attention: 1 of 1 taken"


def test_model_memory_group(clock, monkeypatch):
    peaks = iter([10, 20])
    monkeypatch.setattr(memory, "peak_megabytes", lambda call: next(peaks))
    (result,) = model_memory.measure("case", small_gpt2(), device="cpu")
    assert (result.peers["Inductor"] - result.ours, result.note) == (
        pytest.approx(10),
        "7 MB of weights",
    )


def test_cold_group_gives_each_backend_an_empty_cache(clock, monkeypatch):
    caches = []

    def here(cache, work, *args):
        caches.append(cache)
        return work(*args)

    monkeypatch.setattr(cold, "in_new_process", here)
    (result,) = cold.measure("case", small_gpt2(), device="cpu")
    assert len(set(caches)) == 2 and list(result.peers) == ["Inductor"] and result.ours > 0


def test_generate_group(clock, monkeypatch):
    monkeypatch.setattr(CompileConfig, "_compile_all_devices", True)
    monkeypatch.setattr(generate, "NEW_TOKENS", 7)
    monkeypatch.setattr(generate, "ROUNDS", 1)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "vocab_size": 200,
        "num_attention_heads": 2,
    }
    config = LlamaConfig(num_hidden_layers=1, eos_token_id=None, **sizes)
    (result,) = generate.measure("case", config, 2, 9, device="cpu")
    assert result.note == "a token" and result.ratio > 0


def test_linear_loss_group(clock, monkeypatch):
    monkeypatch.setattr(memory, "peak_megabytes", lambda call: 5)
    (result,) = linear_loss.measure("case", 24, 200, 72, device="cpu")
    assert (result.taken, result.ratio) == (1, 1.5)
    assert result.note.endswith("TileScale 5, Inductor 5")


def test_the_build_group_tries_100_values_of_m():
    assert len(set(build.ROW_COUNTS)) == 100


def test_a_crash_or_a_hang_loses_no_other_result(tmp_path, monkeypatch, capsys):
    endings = {"crashes": "os._exit(3)", "hangs": "time.sleep(600)", "works": "pass"}
    for name, ending in endings.items():
        source = f"""
            import os, time
            from benchmarks.results import Result

            def measure(case):
                yield Result(case, "µs", 2.0, {{"peer": 3.0}})
                {ending}

            CASES = {{"chosen": measure, "other": measure}}
        """
        (tmp_path / f"group_that_{name}.py").write_text(textwrap.dedent(source), encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    command.run({name: f"group_that_{name}" for name in endings}, tmp_path, "chosen", timeout=8)

    groups = json.loads((tmp_path / "results.json").read_text(encoding="utf-8"))["groups"]
    assert [[r["ratio"] for r in group["results"]] for group in groups.values()] == [[1.5]] * 3
    failures = [group["failure"] for group in groups.values()]
    assert failures == ["chosen: exit status 3", "chosen: stopped after 8 s", None]
    assert capsys.readouterr().out.count("FAILED") == 2
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_without_a_hopper_gpu_the_command_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit) as stop:
        command.main([])
    assert stop.value.code == 1
    assert capsys.readouterr().err == "The benchmarks need a Hopper GPU, and torch finds no GPU.\n"
