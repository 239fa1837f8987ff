"""Unchanged Hugging Face base models in bf16, with random weights and no dropout."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from transformers import AutoModel, BertConfig, GPT2Config, LlamaConfig, ViTConfig

from benchmarks import timing
from benchmarks.checks import check, count_attention, count_products
from benchmarks.results import Cases, Result

ROUNDS = 15
# Eager is the reference, and it rounds to bf16 after every operation.
TOLERANCE = 0.1
BACKENDS = {"TileScale": "tilescale", "Inductor": "inductor"}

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


class Workload(NamedTuple):
    config: Any
    batch: int
    length: int
    training: bool


class Run:
    """A workload's model and inputs."""

    def __init__(self, workload: Workload, device: str) -> None:
        config, batch, length, self.training = workload
        torch.compiler.reset()  # The cases share code, and would pass Dynamo's limit of recompiles.
        with torch.device(device):
            self.model = AutoModel.from_config(config, dtype=torch.bfloat16).train(self.training)
            self.inputs = _inputs(config, batch, length)
            self.gradient = torch.randn(batch, length, config.hidden_size, dtype=torch.bfloat16)
        self.trained = dict(self.model.named_parameters()) if self.training else {}

    def step(self, forward: Callable[..., Any]) -> Sequence[torch.Tensor]:
        with torch.set_grad_enabled(self.training):
            hidden = forward(self.inputs).last_hidden_state
        weights = list(self.trained.values())
        gradients = torch.autograd.grad(hidden, weights, self.gradient) if weights else ()
        return hidden.detach(), *gradients

    def compiled(self, backend: str) -> Callable[[], Sequence[torch.Tensor]]:
        forward = torch.compile(self.model, backend=backend, fullgraph=True)
        return functools.partial(self.step, forward)

    def checked(self) -> timing.Contenders:
        """Each backend's step, once it has agreed with eager's."""
        labels = ["output", *(f"gradient of {name}" for name in self.trained)]
        expected, steps = self.step(self.model), timing.Contenders()
        for name, backend in BACKENDS.items():
            steps[name] = step = self.compiled(backend)
            for label, actual, reference in zip(labels, step(), expected, strict=True):
                check(f"{name}'s {label}", actual, reference, TOLERANCE)
        return steps


def measure(case: str, workload: Workload, device: str = "cuda") -> Iterator[Result]:
    run = Run(workload, device)
    contenders = run.checked() | {"eager": functools.partial(run.step, run.model)}
    times = timing.compare(contenders, ROUNDS)
    ours, layers = contenders["TileScale"], workload.config.num_hidden_layers
    note = f"attention: {count_attention(ours).forward} of {layers} taken"
    yield Result(case, "µs", times.pop("TileScale"), times, *count_products(ours), note=note)


def _inputs(config: Any, batch: int, length: int) -> torch.Tensor:
    if config.model_type == "vit":  # The image's size sets the length.
        return torch.randn(batch, 3, config.image_size, config.image_size, dtype=torch.bfloat16)
    return torch.randint(config.vocab_size, (batch, length))


WORKLOADS = {
    f"{name} {batch}x{length}, {'training' if training else 'forward'}": Workload(
        config, batch, length, training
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
CASES: Cases = {name: functools.partial(measure, workload=w) for name, w in WORKLOADS.items()}
