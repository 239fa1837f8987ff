"""Primitives that each thread calls: barriers, atomics, shuffles, output and imported CUDA."""

from collections.abc import Callable

from torch_tilescale.lowering.errors import ProgramError
from torch_tilescale.lowering.ir import scalar
from torch_tilescale.lowering.ir.build import assign, do, when
from torch_tilescale.lowering.ir.nodes import Assert, Body, Call, Invoke, Region, Stmt, Sync
from torch_tilescale.lowering.ir.scalar import Expr
from torch_tilescale.lowering.select.site import Site


def lower_sync(site: Site, sync: Sync) -> Body:
    site.refuse_in_turn(sync.where)
    return (site.meet(range(site.warps.team_warps)),)


def lower_failure(site: Site, check: Assert) -> Stmt:
    """`fail` prints by a call, for which ptxas would serialize every wgmma."""
    # A file's path would make the same program build again from each checkout.
    texts = check.message, check.where.function if check.where else ""
    alone = "trap" if site.program.verified.outline.has_wgmma else "fail"
    return do("give_up" if site.program.peers else alone, *map(_literal, texts))


def lower_invoke(site: Site, call: Invoke, value: Callable[[Expr], Expr], first_copy: Expr) -> Body:
    """Where several threads run one iteration of a parallel loop, `first_copy` picks one."""
    args, inside = [], []
    for arg in call.args:
        if isinstance(arg, Region):
            indices = [value(index) for index in arg.origin]
            args.append(site.flat(arg.buffer).address(site.offset(arg.buffer, indices)))
            inside += [site.inside(arg.buffer, indices)] * (call.kind == "atomic")
        else:
            args.append(_literal(arg) if isinstance(arg, str) else value(arg))
    once = call.kind == "print" or any(buffer.space != "local" for buffer in call.written)
    run: Stmt = Call(call.name, tuple(args))
    otherwise = []
    if result := call.result:
        if once and scalar.as_int(first_copy) != 1:
            raise ProgramError(
                "Several threads run each iteration of this loop, since they all hold its "
                "fragment, and only one of them can get this result.",
                call.where,
                details="Store the result in a shared tile, in a loop that writes no fragment.",
            )
        run = assign(result, scalar.call(result.dtype, call.name, *args))
        otherwise = [assign(result, scalar.const(0, result.dtype))]
    return when(scalar.all_of([first_copy] * once + inside), _ordered(call, run), otherwise)


def _ordered(call: Invoke, access: Stmt) -> Body:
    """A relaxed access beside a fence orders as much as an access with that order does."""
    if call.kind == "fence":
        return (access,)
    after = do("fence_system" if call.system else "fence_memory")
    before = do("fence_sequential") if call.order == "seq_cst" else after
    if call.name.startswith("ts::wait_for<"):  # Its load acquires, though not for TMA.
        after = do("fence_proxy_global")
    releases = call.order in ("release", "acq_rel", "seq_cst")
    acquires = call.order in ("acquire", "acq_rel", "seq_cst")
    return (*[before] * releases, access, *[after] * acquires)


def _literal(text: str) -> Expr:
    # The printer escapes nothing.
    plain = (
        chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in text.encode()
    )
    return scalar.tvm.ir.expr.StringImm("".join(plain))
