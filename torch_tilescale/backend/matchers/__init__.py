"""One matcher a file. A matcher reads an ATen graph: it changes nothing and decides nothing."""

from collections.abc import Callable, Iterator

from torch import fx

from torch_tilescale.backend.candidate import Candidate
from torch_tilescale.backend.matchers import decomposed_gemm, gemm, other_products

MATCHERS: tuple[Callable[[fx.Node], Candidate | None], ...] = (
    gemm.match,
    decomposed_gemm.match,
    other_products.match,
)


def candidates(graph: fx.Graph) -> Iterator[Candidate]:
    """The first match at each node. The caller may replace each before it asks for the next."""
    claimed: set[fx.Node] = set()
    for node in list(graph.nodes):
        if node.op != "call_function" or node in claimed:
            continue
        if found := next(filter(None, (match(node) for match in MATCHERS)), None):
            claimed.update(found.nodes)
            yield found
