"""The passes that settle where tiles lie, before a program is cut into operations."""

from torch_tilescale.lowering.passes.slices import unslice_fragments

PLACEMENT = (
    unslice_fragments,  # tile operations take whole fragments
)
