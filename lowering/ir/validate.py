"""What must hold of a program between any two passes. Tests run this; a failure is our bug."""

from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.nodes import Body, For, Let, Parallel, Program, Region, Role
from torch_tilescale.lowering.ir.scalar import Var


def validate(program: Program, after: str) -> None:
    """Every variable is bound where it is used, and every buffer is known."""
    bound = {*program.sizes, *program.tensor_maps, *filter(scalar.is_expr, program.params)}
    if program.blocks is None:
        bound |= {*program.block_axes, program.thread}
    _validate(program, program.body, bound, after)


def _validate(program: Program, body: Body, outer: set[Var], after: str) -> None:
    bound = set(outer)
    for stmt in body:
        what = f"After {after}, a {type(stmt).__name__}"
        exprs = [] if isinstance(stmt, Role) else walk.expressions(stmt)
        free = {variable for expr in exprs for variable in scalar.variables(expr)} - bound
        assert not free, f"{what} uses the unbound {sorted(v.name for v in free)}."
        unknown = (walk.own_reads(stmt) | walk.writes([stmt])) - set(program.buffers)
        assert not unknown, f"{what} uses the unknown {sorted(unknown)}."
        for region in (value for value in vars(stmt).values() if isinstance(value, Region)):
            ranks = {len(region.origin), len(region.extents), len(region.buffer.shape)}
            assert len(ranks) == 1, (
                f"{what} has a region of the wrong rank in {region.buffer.name}."
            )
        inner = (
            [stmt.var] if isinstance(stmt, For) else stmt.axes if isinstance(stmt, Parallel) else []
        )
        for arm in (getattr(stmt, "body", ()), getattr(stmt, "otherwise", ())):
            _validate(program, arm, bound | set(inner), after)
        if isinstance(stmt, Let):
            bound.add(stmt.var)
