"""The life of a kernel: one list of passes, from a traced program to CUDA text."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch_tilescale.lowering.errors import ScheduleError
from torch_tilescale.lowering.ir import scalar, walk
from torch_tilescale.lowering.ir.nodes import Buffer, Program
from torch_tilescale.lowering.ir.scalar import Expr, Var
from torch_tilescale.lowering.ir.validate import validate
from torch_tilescale.lowering.launch import (
    KernelSpec,
    PointerArg,
    ScalarArg,
    ScalarParam,
    TensorMapArg,
    TensorParam,
)
from torch_tilescale.lowering.machine import WARP
from torch_tilescale.lowering.passes.check import check
from torch_tilescale.lowering.passes.choose import list_options
from torch_tilescale.lowering.passes.classify import classify_copies, is_aligned
from torch_tilescale.lowering.passes.clusters import check_clusters
from torch_tilescale.lowering.passes.conversions import convert_conflicts
from torch_tilescale.lowering.passes.dependent_launch import overlap_launch
from torch_tilescale.lowering.passes.edges import mask_edges_only
from torch_tilescale.lowering.passes.gemms import classify_gemms, fit_gemms
from torch_tilescale.lowering.passes.hand_roles import assign_roles
from torch_tilescale.lowering.passes.head_starts import give_head_starts
from torch_tilescale.lowering.passes.interleave import interleave_copies
from torch_tilescale.lowering.passes.late_stores import delay_stores
from torch_tilescale.lowering.passes.layouts import infer_layouts
from torch_tilescale.lowering.passes.lone_elements import share_indexed_fragments
from torch_tilescale.lowering.passes.materialize import materialize
from torch_tilescale.lowering.passes.meetings import check_meetings, hoist_meetings
from torch_tilescale.lowering.passes.operations import split_operations
from torch_tilescale.lowering.passes.outline import outline_of
from torch_tilescale.lowering.passes.overlap import arrange_around_gemms
from torch_tilescale.lowering.passes.peer_exchanges import check_exchange
from torch_tilescale.lowering.passes.peers import expose_to_peers, place_accesses
from torch_tilescale.lowering.passes.profile import MARKS
from torch_tilescale.lowering.passes.rare_work import group_rare_work
from torch_tilescale.lowering.passes.reducers import expand_reducers
from torch_tilescale.lowering.passes.resources import fit_resources
from torch_tilescale.lowering.passes.select import select_instructions
from torch_tilescale.lowering.passes.signals import (
    expand_multicasts,
    expose_buffers,
    note_read_only,
    settle_async_loads,
)
from torch_tilescale.lowering.passes.slices import unslice_fragments
from torch_tilescale.lowering.passes.storage import arrange_storage
from torch_tilescale.lowering.passes.synchronize import synchronize
from torch_tilescale.lowering.passes.target import check_target
from torch_tilescale.lowering.passes.updates import check_updates
from torch_tilescale.lowering.passes.wide_loops import widen_loops
from torch_tilescale.lowering.peer_arguments import PREFIX
from torch_tilescale.lowering.printer import print_cuda
from torch_tilescale.lowering.schedule.ranking import Ranker
from torch_tilescale.lowering.schedule.resolve import resolve
from torch_tilescale.lowering.schedule.verify import verify
from torch_tilescale.lowering.sizes import TYPICAL_SIZE, Size

Pass = Callable[[Program], Program]


def choose_schedule(program: Program) -> Program:
    if program.schedule is not None:
        return program
    sizes = {size.name: TYPICAL_SIZE for size in program.sizes}
    _, best = Ranker(list_options(program)).rank(sizes)[0]
    return replace(program, schedule=best.schedule)


def verify_schedule(program: Program) -> Program:
    assert program.schedule is not None
    plan = (resolve if program.by_hand else verify)(outline_of(program), program.schedule)
    threads = {
        node.id: range(role.warps_lo * WARP, (role.warps_lo + role.team_warps) * WARP)
        for name, role in plan.roles.items()
        for node in plan.operations(name)
    }
    fitted = fit_gemms(program, threads)
    return replace(program, plan=plan) if fitted is program else verify_schedule(fitted)


ANALYSES: tuple[Pass, ...] = (
    place_accesses,  # what is proved to be on this rank is local, and the peers' arguments exist
    check,  # shapes, types and regions are sound
    check_target,  # the target has what the program uses
    check_meetings,  # as many threads reach each barrier and shuffle as it needs
    assign_roles,  # branches that give tile operations to some warps are the roles of a schedule
    hoist_meetings,  # all of a role's threads reach each T.sync_threads
    settle_async_loads,  # TMA can run each load that signals a barrier
    expand_multicasts,  # a load for several blocks is a meeting, then TMA or remote copies
    check_clusters,  # the blocks of a cluster reach its barrier and its reductions together
    note_read_only,  # the tensors that the program never writes are known
    expose_to_peers,  # no load runs ahead of a wait for a peer
    expose_buffers,  # the program's own synchronization lists what it may be guarding
    group_rare_work,  # what changes nothing unless a flag is set is one operation, with that flag
    arrange_around_gemms,  # in a loop, no work stands where it would hold a gemm up needlessly
    mask_edges_only,  # masking loops are guarded, and run only on tiles that they change
    classify_gemms,  # every gemm has an instruction, and a result in the type that it adds in
    expand_reducers,  # a parallel loop's updates of a reducer are a tile, and then its reduction
    check_updates,  # no two iterations of a parallel loop update one element
    arrange_storage,  # buffers with a T.Layout are indexed in that order
    widen_loops,  # a parallel loop that asks for it reads and writes tensors through fragments
    share_indexed_fragments,  # only parallel loops index a fragment of several elements
    unslice_fragments,  # tile operations take whole fragments
    split_operations,  # every operation has an id and its own guard
    convert_conflicts,  # one layout serves all the uses of each fragment
    check_exchange,  # only copies, which wait or are counted, use a gather's or a sum's tensors
    classify_copies,  # every copy has an engine
)
SCHEDULING: tuple[Pass, ...] = (
    choose_schedule,  # there is a schedule, written or chosen
    verify_schedule,  # it cannot hang, race or change the result
    infer_layouts,  # every fragment and parallel loop has a layout
    fit_resources,  # registers and barriers suffice; every shared buffer has an offset
    materialize,  # only role branches, tile loops and handshakes remain around the operations
    delay_stores,  # where registers allow, a tile's result leaves under the next tile's gemms
    select_instructions,  # operations are blocks of primitives
    synchronize,  # waits, fences and barriers order the blocks
    give_head_starts,  # one of two warpgroups stores a tile while the other still multiplies
    interleave_copies,  # cp.async copies stand among the instructions of the gemm after them
    overlap_launch,  # under dependent launch, each role waits for the previous kernel
)
PASSES = ANALYSES + SCHEDULING


def run(program: Program, passes: Sequence[Pass] = PASSES, validating: bool = False) -> Program:
    for step in passes:
        try:
            program = step(program)
        except ScheduleError as error:
            if error.locations:
                raise
            where = program.schedule_where or program.where
            raise type(error)(error.problem, where, details=error.details) from None
        if validating:
            validate(program, after=step.__name__)
    return program


def lower(program: Program, validating: bool = False) -> KernelSpec:
    return emit(run(program, PASSES, validating))


def emit(program: Program) -> KernelSpec:
    """Print a program that has been through all the passes, and say how to launch it."""
    schedule = program.verified.schedule
    statements = list(walk.walk(program.body))
    addressed = walk.touches(program.body)
    used = {
        v for stmt in statements for expr in walk.expressions(stmt) for v in scalar.variables(expr)
    }
    tensors = [param for param in program.params if isinstance(param, Buffer)]
    numbers = [
        v for v in (*program.params, *program.sizes) if not isinstance(v, Buffer) and v in used
    ]
    arguments: list[tuple[Buffer | Var, PointerArg | ScalarArg | TensorMapArg]] = [
        *program.tensor_maps.items(),
        *((tensor, PointerArg(tensor.name)) for tensor in tensors if tensor.name in addressed),
        *((number, ScalarArg(number.name, scalar.dtype_of(number))) for number in numbers),
        *((v, ScalarArg(v.name, "uint64", n)) for v, n in program.reciprocals.items() if v in used),
    ]
    source, lines = print_cuda(program, [variable for variable, _ in arguments])
    return KernelSpec(
        name=program.name,
        source=source,
        lines=lines,
        foreign=program.foreign,
        arch=program.arch,
        params=tuple(
            _parameter(program, p) for p in program.params if not p.name.startswith(PREFIX)
        ),
        args=tuple(arg for _, arg in arguments),
        blocks=_size(program, program.blocks),
        threads=schedule.num_warps * WARP,
        cluster=schedule.grid.cluster * program.cluster,
        shared_bytes=max((block.offset + block.size for block in program.shared), default=0),
        shared=program.shared,
        schedule=schedule,
        dependent=program.dependent_launch != "off",
        ranks=program.peers.ranks if program.peers else None,
        cell=program.peers.cell if program.peers else None,
        clustered_axes=tuple(
            (_size(program, extent), blocks)
            for extent, blocks in zip(program.grid, program.cluster_dims, strict=False)
        ),
    )


def _size(program: Program, expr: Expr) -> Size:
    size = scalar.to_size(expr, program.sizes)
    assert size is not None, "the trace and the check have refused such sizes"
    return size


def _parameter(program: Program, param: Buffer | Var) -> TensorParam | ScalarParam:
    if not isinstance(param, Buffer):
        return ScalarParam(param.name, scalar.dtype_of(param))
    is_filled = program.peers is not None and program.peers.fills(param)
    written = {*program.verified.outline.root.writes} - program.read_only
    return TensorParam(
        param.name,
        param.dtype,
        shape=tuple(_size(program, extent) for extent in param.shape),
        strides=tuple(_size(program, stride) for stride in param.strides),
        aligned=(is_filled or param.name in program.copied) and is_aligned(program, param),
        written=is_filled or param.name in {*written, MARKS},
    )
