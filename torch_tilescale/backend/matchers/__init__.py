"""One matcher a file. A matcher reads a graph: it changes nothing and decides nothing."""

from collections.abc import Callable, Iterator

from torch import fx

from torch_tilescale.backend.candidate import Candidate
from torch_tilescale.backend.matchers import (
    collective,
    decomposed_gemm,
    fused_gemm,
    gemm,
    grouped_gemm,
    other_products,
    own_attention,
    own_linear_loss,
    own_rows,
    scaled_gemm,
    tf32_gemm,
)

Matchers = tuple[Callable[[fx.Node], Candidate | None], ...]

# These read the ATen graphs of forward and backward.
MATCHERS: Matchers = (
    tf32_gemm.match,
    gemm.match,
    fused_gemm.match,
    decomposed_gemm.match,
    collective.match,
    grouped_gemm.match,
    scaled_gemm.match,
    other_products.match,
    own_attention.match,
    own_linear_loss.match,
    own_rows.match,
)


def candidates(graph: fx.Graph, matchers: Matchers = MATCHERS) -> Iterator[Candidate]:
    """The first match at each node. The caller may replace each before it asks for the next."""
    claimed: set[fx.Node] = set()
    for node in list(graph.nodes):
        if node.op != "call_function" or node in claimed:
            continue
        if found := next(filter(None, (match(node) for match in matchers)), None):
            claimed.update(found.nodes)
            yield found
