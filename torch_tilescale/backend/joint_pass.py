"""The pass over the graph that holds forward and backward, before Inductor's own patterns."""

from torch import fx

from torch_tilescale.backend.loss_gradient import open_loss_gradients
from torch_tilescale.backend.mask_recovery import recover_masks
from torch_tilescale.backend.row_strides import allow_any_strides
from torch_tilescale.backend.softmax_axis import hide_other_axes


def prepare_graph(graph: fx.Graph) -> None:
    hide_other_axes(graph)
    recover_masks(graph)
    open_loss_gradients(graph)
    allow_any_strides(graph)
