"""Unchanged Hugging Face base models in bf16, with random weights and no dropout."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import AutoModel, BertConfig, GPT2Config, LlamaConfig, ViTConfig

from benchmarks import timing
from benchmarks.checks import check, count_attention, count_products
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
LLAMA_8B = LlamaConfig(
    num_hidden_layers=2,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=8192,
    use_cache=False,
)
BERT = BertConfig(num_hidden_layers=4, attention_probs_dropout_prob=0.0, hidden_dropout_prob=0.0)
VIT = ViTConfig(num_hidden_layers=4)
GPT2 = GPT2Config(n_layer=4, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False)


def measure(
    case: str, config: Any, batch: int, length: int, training: bool, device: str = "cuda"
) -> Iterator[Result]:
    with torch.device(device):
        model = AutoModel.from_config(config, dtype=torch.bfloat16).train(training)
        inputs = _inputs(config, batch, length)
        gradient = torch.randn(batch, length, config.hidden_size, dtype=torch.bfloat16)
    names, parameters = zip(*model.named_parameters(), strict=True)

    def step(forward: Callable[..., Any]) -> Sequence[torch.Tensor]:
        with torch.set_grad_enabled(training):
            hidden = forward(inputs).last_hidden_state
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
    ours = contenders["TileScale"]
    note = f"attention: {count_attention(ours).forward} of {config.num_hidden_layers} taken"
    yield Result(case, "µs", times.pop("TileScale"), times, *count_products(ours), note=note)


def _inputs(config: Any, batch: int, length: int) -> torch.Tensor:
    if config.model_type == "vit":  # The image's size sets the length.
        return torch.randn(batch, 3, config.image_size, config.image_size, dtype=torch.bfloat16)
    return torch.randint(config.vocab_size, (batch, length))


CASES: Cases = {
    f"{name} {batch}x{length}, {'training' if training else 'forward'}": functools.partial(
        measure, config=config, batch=batch, length=length, training=training
    )
    for name, config, batch, length, training in (
        ("Llama 8B", LLAMA_8B, 2, 4096, False),
        ("Llama 1B", LLAMA_1B, 4, 2048, False),
        ("BERT", BERT, 64, 512, False),
        ("GPT-2", GPT2, 16, 1024, False),
        ("ViT", VIT, 256, 197, False),
        ("Llama 1B", LLAMA_1B, 4, 2048, True),
        ("GPT-2", GPT2, 16, 1024, True),
    )
}
