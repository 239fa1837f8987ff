"""The step that fuses a graph's GEMMs, before the matchers see it."""

from torch import fx

from torch_tilescale.backend.fusion.epilogues import fuse_epilogue
from torch_tilescale.backend.fusion.products import product_at
from torch_tilescale.backend.fusion.side_by_side import fuse_siblings
from torch_tilescale.backend.policy import Policy


def fuse_products(graph: fx.Graph, policy: Policy) -> None:
    # An epilogue saves trips to memory, and sharing a kernel only launches, so it has first pick.
    for fuse in (fuse_epilogue, fuse_siblings):
        for node in graph.nodes:
            if (product := product_at(node)) and policy.may_fuse(product.candidate.device):
                fuse(product, policy)
