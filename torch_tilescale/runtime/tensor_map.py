"""A tensor as TMA sees it."""

from dataclasses import dataclass

from torch_tilescale.lowering.dtypes import BYTES
from torch_tilescale.lowering.launch import ALIGNMENT

MAX_RANK = 5
MAX_SIZE = 2**32
MAX_BOX = 256
STRIDE_BYTES_LIMIT = 2**40
SWIZZLES = (0, 32, 64, 128)


@dataclass(frozen=True)
class TensorMap:
    """The fields of a CUtensorMap, in torch's order, innermost last. Strides count elements.

    Raises ValueError for a map that TMA would refuse.
    """

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int
    to_tf32: bool = False

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise ValueError(problem)

    def _problem(self) -> str | None:
        shape, strides, box = self.shape, self.strides, self.box
        if self.dtype not in BYTES:
            return f"the dtype is {self.dtype}; TMA needs one of {', '.join(BYTES)}."
        if not 1 <= len(shape) <= MAX_RANK:
            return f"the shape is {shape}; TMA needs 1 to {MAX_RANK} dimensions."
        if not len(shape) == len(strides) == len(box):
            return f"the shape {shape}, strides {strides} and box {box} need the same rank."
        if self.address <= 0 or self.address % ALIGNMENT:
            return f"the address is {self.address:#x}; TMA needs a multiple of {ALIGNMENT}, not 0."
        if not all(1 <= size <= MAX_SIZE for size in shape):
            return f"the shape is {shape}; TMA needs sizes from 1 to 2**32."
        if strides[-1] != 1:
            return f"the strides are {strides}; TMA needs an innermost stride of 1."

        width = BYTES[self.dtype]
        pitches = [stride * width for stride in strides[:-1]]
        if not all(0 < pitch < STRIDE_BYTES_LIMIT and pitch % ALIGNMENT == 0 for pitch in pitches):
            return (
                f"the outer strides are {pitches} bytes; TMA needs positive multiples of "
                f"{ALIGNMENT}, below 2**40."
            )
        if not all(1 <= size <= MAX_BOX for size in box):
            return f"the box is {box}; TMA needs sizes from 1 to {MAX_BOX}."
        if self.swizzle_bytes not in SWIZZLES:
            return f"the swizzle is {self.swizzle_bytes} bytes; TMA needs one of {SWIZZLES}."

        row = box[-1] * width
        if row % ALIGNMENT:
            return f"the box's rows are {row} bytes; TMA needs a multiple of {ALIGNMENT}."
        if self.swizzle_bytes and row > self.swizzle_bytes:
            return f"the box's rows are {row} bytes; the swizzle allows {self.swizzle_bytes}."
        return None
