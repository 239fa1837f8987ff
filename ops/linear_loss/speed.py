"""How many rows a round takes, and where rounds would cost more than they save."""

from torch_tilescale.lowering.machine import H100
from torch_tilescale.lowering.sizes import ceildiv

# Each round adds to the whole of the weight's gradient, which this many rows make a small cost.
_ROWS = 4096
_LOGITS = 2**27
_TILE = 128
_LEAST_FILL = 0.7


def rows_at_once(count: int, classes: int) -> int:
    """Equal shares of `count`, in whole tiles."""
    rounds = max(ceildiv(count, max(_ROWS, _LOGITS // classes)), 1)
    return min(ceildiv(count, rounds * _TILE) * _TILE, count)


def why_slow(
    count: int, classes: int, features: int, keeps_gradient: bool, repeats: bool
) -> str | None:
    """With `keeps_gradient` the weight is trained, and with `repeats` backward needs the logits."""
    rows = rows_at_once(count, classes)
    if rows == count:
        return "the logits are too few to be worth making in parts"
    if keeps_gradient and count < 2 * features:
        return "the weight's gradient in float32 would take more memory than the logits do"
    if repeats:
        return 'with reduction="none", backward would have to make the logits again'
    if min(rows, classes) * features < _LEAST_FILL * H100.multiprocessors * _TILE**2:
        return "a part's gradients have too few tiles to fill the GPU"
    return None
