"""Advice on matters that the compiler settles itself. None of it changes a kernel."""

from torch_tilescale.language.builder import current, mistake
from torch_tilescale.language.values import Scalar, to_expr


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """The schedule orders the grid's tiles for L2."""
    current()
    if enable and (type(panel_size) is not int or panel_size < 1):
        raise mistake(f"panel_size is {panel_size!r}; it must be a positive constant.")
    if order not in ("row", "column", "col"):
        raise mistake(f"order is {order!r}; it must be 'row' or 'column'.")


def assume(condition: Scalar) -> None:
    """Nothing is left unchecked on the strength of a promise."""
    current()
    to_expr(condition, "bool")


def leave_registers(count: int = 0) -> None:
    """The schedule divides the registers among its roles."""
    current()
