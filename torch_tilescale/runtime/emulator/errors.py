"""What can go wrong on the emulator."""

from torch_tilescale.lowering.errors import TileScaleError
from torch_tilescale.runtime.errors import BuildError


class HostCompilerError(BuildError):
    """The C++ compiler is missing, or refused the source."""


class EmulatorError(TileScaleError, RuntimeError):
    """A kernel did something that on a GPU would fault, or could give a wrong answer."""


class EmulatorDeadlock(EmulatorError):
    """A kernel that would never finish."""
