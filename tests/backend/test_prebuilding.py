import torch
import torch.nn.functional as F
from torch._inductor.utils import fresh_cache

from torch_tilescale.backend import prebuilding
from torch_tilescale.ops import gemm
from torch_tilescale.runtime import cache


def layers(x, weights):
    for w in weights:
        x = F.scaled_dot_product_attention(x, x, x) @ w
    return x


def test_identical_layers_share_kernels_that_are_built_before_the_first_call(
    device, randn, assert_near, monkeypatch
):
    counts, late, cached, build_together = [], [], cache.cached, prebuilding.build_together

    def counting(kernels, count, *rest):
        counts.append(count)
        build_together(kernels, count, *rest)
        monkeypatch.setattr(cache, "cached", watching)

    def watching(kind, key, build):
        return cached(kind, key, lambda: (late.append(kind), build())[1])

    monkeypatch.setattr(prebuilding, "build_together", counting)
    gemm.clear_plans()
    x = randn(1, 2, 136, 24, device=device, dtype=torch.float16)
    weights = [randn(24, 24, device=device, dtype=torch.float16) / 5 for _ in range(4)]
    with fresh_cache():
        compiled = torch.compile(layers, backend="tilescale", options={"force": True})
        assert_near(compiled(x, weights), layers(x, weights))
    assert counts == [2] and not late
