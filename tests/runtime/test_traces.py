import itertools
import json

import torch

import torch_tilescale
from examples import matmul, trace


def test_each_role_s_work_and_waits_are_recorded_in_order(tmp_path, device):
    sizes = (256, 192, 320)
    large = torch_tilescale.compile(matmul.program(16384, 3072, 768))
    kernel = torch_tilescale.compile(matmul.program(*sizes), out_idx=-1, schedule=large.schedule)
    inputs = matmul.inputs(*sizes, device)
    assert torch.equal(kernel.save_trace(tmp_path / "t.json", *inputs), kernel(*inputs))

    events = [
        e for e in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if not e["pid"]
    ]
    lanes = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    assert {"producer", "consumer 0"} <= set(lanes)
    spans = {
        lane: [e for e in events if e["ph"] == "X" and e["tid"] == n] for lane, n in lanes.items()
    }
    producer, consumer = ([e["name"] for e in spans[lane]] for lane in ("producer", "consumer 0"))
    assert producer.count("copy_xs") == consumer.count("gemm_acc") == 5
    assert consumer.count("wait for xs_ws.full") == 5 and consumer.count("copy_out") == 1
    for lane in spans.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-9 for a, b in itertools.pairwise(lane))
        assert all((e["cat"] == "wait") == e["name"].startswith("wait") for e in lane)


def test_the_example_draws_a_picture(tmp_path):
    trace.main(tmp_path / "roles", sizes=(128, 192, 128))
    assert (tmp_path / "roles.png").read_bytes().startswith(b"\x89PNG")
