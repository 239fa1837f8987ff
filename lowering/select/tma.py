"""Copies between tensors and shared tiles by the tensor memory accelerator."""

from collections.abc import Callable, Sequence

from torch_tilescale.lowering.ir.build import do, repeat
from torch_tilescale.lowering.ir.nodes import Body, Copy, Multicast, Region, Stmt
from torch_tilescale.lowering.ir.peers import AtPeer
from torch_tilescale.lowering.ir.scalar import Expr
from torch_tilescale.lowering.layout.boxes import boxes_for
from torch_tilescale.lowering.select.elementwise import Scalars
from torch_tilescale.lowering.select.site import Site


def box_of(region: Region, rows: int, columns: int) -> list[int]:
    """A box of the tensor's rank, for a piece of a region that is a matrix or a row."""
    sizes = iter([rows, columns][-len(region.shape) :])
    return [1 if extent == 1 else next(sizes) for extent in region.extents]


def coordinates(site: Site, region: Region, row: Expr, column: Expr) -> list[Expr]:
    indices = region.element([row, column][-len(region.shape) :])
    return [site.bounds.simplify(Scalars(site).value(index)) for index in reversed(indices)]


def _for_each_box(
    site: Site,
    tensor: Region,
    tile: Region,
    issue: Callable[[Expr, Expr, Sequence[Expr]], Stmt],
    shares: int = 1,
    share: Expr | int = 0,
    to_tf32: bool = False,
) -> Body:
    """`issue` is given a box's shared address, the tensor map and the box's coordinates."""
    layout = tile.buffer.shared_layout
    boxes = boxes_for(layout, shares)
    assert boxes, "the copy was classified for TMA"
    tensor_map = site.tensor_map(
        tensor.buffer, box_of(tensor, boxes.rows, boxes.columns), layout.swizzle, to_tf32
    )
    leading = [Scalars(site).value(start) for start in tile.origin[:-2]]

    def one(index: Expr) -> list[Stmt]:
        number = share * (boxes.count // shares) + index
        row, column = number % boxes.down * boxes.rows, number // boxes.down * boxes.columns
        address = site.plain_address(tile.buffer, [*leading, row, column][-len(tile.extents) :])
        return [issue(address, tensor_map, coordinates(site, tensor, row, column))]

    return repeat(boxes.count // shares, one, "box", site.bounds)


def _run(site: Site, tile: Region, tensor: Region) -> tuple[Expr, Expr, int]:
    """The two addresses and the bytes of a copy that needs no descriptor."""
    near, far = ([Scalars(site).value(start) for start in r.origin] for r in (tile, tensor))
    address = site.flat(tensor.buffer).address(site.offset(tensor.buffer, far))
    return site.plain_address(tile.buffer, near), address, tile.size * tile.buffer.element_bytes


def lower_tma_load(site: Site, copy: Copy) -> Body:
    return site.by_one_thread(issue_tma_load(site, copy))


def issue_tma_load(site: Site, copy: Copy) -> Body:
    barrier, rank = site.placed.barrier, site.placed.multicast_rank
    cluster = site.program.verified.schedule.grid.cluster

    def issue(address: Expr, tensor_map: Expr, at: Sequence[Expr]) -> Stmt:
        if rank is None:
            return do("tma_load", address, tensor_map, barrier, *at)
        return do("tma_load_multicast", address, tensor_map, barrier, 2**cluster - 1, *at)

    # A block expects the whole tile, whichever blocks of the cluster load its parts.
    expect = do("expect_bytes", barrier, copy.dst.size * copy.dst.buffer.element_bytes)
    if isinstance(copy.src.buffer, AtPeer):
        return expect, do("bulk_load", *_run(site, copy.dst, copy.src), barrier)
    shares, share = (1, 0) if rank is None else (cluster, rank)
    loads = _for_each_box(site, copy.src, copy.dst, issue, shares, share, copy.to_tf32)
    return (expect, *loads)


def lower_tma_multicast(site: Site, load: Multicast, barrier: Expr) -> Body:
    def issue(address: Expr, tensor_map: Expr, at: Sequence[Expr]) -> Stmt:
        return do("tma_load_multicast", address, tensor_map, barrier, load.mask, *at)

    return _for_each_box(site, load.src, load.dst, issue)


def lower_tma_store(site: Site, copy: Copy) -> Body:
    if isinstance(copy.dst.buffer, AtPeer):
        stores: Body = (do("bulk_store", *_run(site, copy.src, copy.dst)),)
    else:
        stores = _for_each_box(
            site, copy.dst, copy.src, lambda address, to, at: do("tma_store", address, to, *at)
        )
    return site.by_one_thread([*stores, do("tma_store_commit"), do("tma_store_wait_read<0>")])
