"""The passes that settle where tiles lie, before a program is cut into operations."""

from torch_tilescale.lowering.passes.lone_elements import share_indexed_fragments
from torch_tilescale.lowering.passes.reducers import expand_reducers
from torch_tilescale.lowering.passes.slices import unslice_fragments
from torch_tilescale.lowering.passes.storage import arrange_storage

PLACEMENT = (
    expand_reducers,  # no two iterations of a parallel loop update one element of a fragment
    arrange_storage,  # buffers with a T.Layout are indexed in that order
    share_indexed_fragments,  # only parallel loops index a fragment of several elements
    unslice_fragments,  # tile operations take whole fragments
)
