"""Unchanged Hugging Face base models in bf16, with random weights and no dropout."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import AutoModel, GPT2Config, LlamaConfig

from benchmarks import timing
from benchmarks.checks import check, count_products
from benchmarks.results import Cases, Result

ROUNDS = 15
# Eager is the reference, and it rounds to bf16 after every operation.
TOLERANCE = 0.1

LLAMA_1B = LlamaConfig(
    num_hidden_layers=2,
    hidden_size=2048,
    intermediate_size=8192,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=131072,
    use_cache=False,
)
GPT2 = GPT2Config(n_layer=4, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False)


def measure(
    case: str, config: Any, batch: int, length: int, training: bool, device: str = "cuda"
) -> Iterator[Result]:
    with torch.device(device):
        model = AutoModel.from_config(config, dtype=torch.bfloat16).train(training)
        tokens = torch.randint(config.vocab_size, (batch, length))
        gradient = torch.randn(batch, length, config.hidden_size, dtype=torch.bfloat16)
    names, parameters = zip(*model.named_parameters(), strict=True)

    def step(forward: Callable[..., Any]) -> Sequence[torch.Tensor]:
        with torch.set_grad_enabled(training):
            hidden = forward(tokens).last_hidden_state
        gradients = torch.autograd.grad(hidden, parameters, gradient) if training else ()
        return hidden.detach(), *gradients

    torch.compiler.reset()  # The cases share code, and would pass Dynamo's limit of recompiles.
    forwards = {
        "TileScale": torch.compile(model, backend="tilescale", fullgraph=True),
        "Inductor": torch.compile(model, fullgraph=True),
        "eager": model,
    }
    labels = ["output", *(f"gradient of {name}" for name in names if training)]
    expected = step(model)
    for name in ("TileScale", "Inductor"):
        for label, actual, reference in zip(labels, step(forwards[name]), expected, strict=True):
            check(f"{name}'s {label}", actual, reference, TOLERANCE)

    contenders: timing.Contenders = {n: functools.partial(step, f) for n, f in forwards.items()}
    times = timing.compare(contenders, ROUNDS)
    yield Result(
        case, "µs", times.pop("TileScale"), times, *count_products(contenders["TileScale"])
    )


CASES: Cases = {
    f"{name} {batch}x{length}, {'training' if training else 'forward'}": functools.partial(
        measure, config=config, batch=batch, length=length, training=training
    )
    for training in (False, True)
    for name, config, batch, length in (("Llama 1B", LLAMA_1B, 4, 2048), ("GPT-2", GPT2, 16, 1024))
}
