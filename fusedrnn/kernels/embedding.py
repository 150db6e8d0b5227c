"""The embedding's gradient: sums over runs of equal, sorted ids, with no atomics.

The N sorted positions are cut into tiles. One launch sums, for every tile at once, the part of a
run that reaches into it from the tile before. In a second, each run's first position adds the rest
of its own tile to those partial sums. So the longest chain of loads for an id that occurs n times
is about TILE / ROWS + n / (TILE x PARTIALS), and the order of every sum is fixed.
"""

# Triton reads the annotations of a kernel's arguments, so they have none.
# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedrnn.kernels.runtime.device import on_device

TILE = tl.constexpr(64)
ROWS = tl.constexpr(8)  # gradient rows in one load; most runs have fewer than this
PARTIALS = tl.constexpr(32)  # partial sums in one load


@triton.jit
def _sum_positions(
    grad_ptr, order_ptr, bags_ptr, scales_ptr, winners_ptr, start, stop, columns, width, BLOCK_D: tl.constexpr
):
    sums = tl.zeros((ROWS, BLOCK_D), tl.float32)
    while start < stop:
        positions = start + tl.arange(0, ROWS)
        uses = tl.load(order_ptr + positions, mask=positions < stop, other=-1)
        sources = uses
        if bags_ptr is not None:
            sources = tl.load(bags_ptr + uses, mask=uses >= 0, other=-1)
        offsets = sources[:, None] * width + columns[None, :]
        mask = (sources >= 0)[:, None] & (columns < width)[None, :]
        if winners_ptr is not None:
            mask &= tl.load(winners_ptr + offsets, mask=mask, other=-1) == uses[:, None]
        terms = tl.load(grad_ptr + offsets, mask=mask, other=0).to(tl.float32)
        if scales_ptr is not None:
            terms *= tl.load(scales_ptr + uses, mask=sources >= 0, other=0)[:, None]
        sums += terms
        start += ROWS
    return tl.sum(sums, axis=0)


@triton.jit(do_not_specialize=["skip"])
def embedding_partials_kernel(
    partials_ptr,  # [tiles, D] float32, written where a run reaches into the tile
    grad_ptr,  # [N, D], or [B, D] for bags
    slots_ptr,  # [N] int64, sorted
    order_ptr,  # [N] int64: the use of an id that each position stands for
    bags_ptr,  # [N] int64: each use's row of grad, or -1 for none. None if each use has a row of its own
    scales_ptr,  # [N] float32: a factor for each use, or None
    winners_ptr,  # [B, D] int64: the one use that each element of grad goes to, or None
    ends_ptr,  # [N] int64: where each position's run ends
    width,  # D
    skip,
    BLOCK_D: tl.constexpr,
):
    """Program i owns BLOCK_D columns of tile i + 1."""
    tile = tl.program_id(0).to(tl.int64) + 1
    columns = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    start = tile * TILE
    slot = tl.load(slots_ptr + start)
    if (slot == tl.load(slots_ptr + start - 1)) & (slot != skip):
        stop = tl.minimum(tl.load(ends_ptr + start), start + TILE)
        sums = _sum_positions(
            grad_ptr, order_ptr, bags_ptr, scales_ptr, winners_ptr, start, stop, columns, width, BLOCK_D
        )
        tl.store(partials_ptr + tile * width + columns, sums, mask=columns < width)


@triton.jit(do_not_specialize=["num_slots", "skip", "mean"])
def embedding_sums_kernel(
    sums_ptr,  # [num_slots, D]
    partials_ptr,  # this and the next seven are as in `embedding_partials_kernel`
    grad_ptr,
    slots_ptr,
    order_ptr,
    bags_ptr,
    scales_ptr,
    winners_ptr,
    ends_ptr,
    num_slots,
    width,
    skip,
    mean,
    BLOCK_D: tl.constexpr,
):
    """Program n owns BLOCK_D columns of the run that starts at position n, if one does."""
    start = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    slot = tl.load(slots_ptr + start)
    previous = tl.load(slots_ptr + start - 1, mask=start > 0, other=-1)
    # Forward asserted that the ids are in range, but asynchronously, so a bad id may still get here.
    if (slot != previous) & (slot != skip) & (slot >= 0) & (slot < num_slots):
        end = tl.load(ends_ptr + start)
        tile = start // TILE + 1
        stop = tl.minimum(end, tile * TILE)
        sums = _sum_positions(
            grad_ptr, order_ptr, bags_ptr, scales_ptr, winners_ptr, start, stop, columns, width, BLOCK_D
        )
        while tile * TILE < end:
            tiles = tile + tl.arange(0, PARTIALS)
            mask = (tiles * TILE < end)[:, None] & (columns < width)[None, :]
            partials = tl.load(partials_ptr + tiles[:, None] * width + columns[None, :], mask=mask, other=0)
            sums += tl.sum(partials, axis=0)
            tile += PARTIALS
        if mean != 0:
            sums /= (end - start).to(tl.float32)
        tl.store(sums_ptr + slot * width + columns, sums.to(sums_ptr.dtype.element_ty), mask=columns < width)


def sort_ids(ids: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """The ids in order, and where each came from. Equal ones keep their order."""
    return ids.sort(stable=True)


def column_block(width: int) -> int:
    """The columns of a table that one program takes."""
    return min(128, max(16, triton.next_power_of_2(width)))


def sum_runs(
    sums: Tensor,
    grad: Tensor,
    slots: Tensor,
    order: Tensor,
    skip: int,
    mean: bool,
    bags: Tensor | None = None,
    scales: Tensor | None = None,
    winners: Tensor | None = None,
) -> None:
    """Set `sums[s]` to the sum, or the mean, of `grad[order[n]]` over the n with `slots[n] == s`.

    `slots` is sorted. Rows that it does not name, and row `skip`, are left alone.
    The last three arguments are for bags, as `embedding_partials_kernel` describes them.
    """
    count, width = len(slots), grad.shape[1]
    if not count or not width:
        return
    block = column_block(width)
    tiles, column_blocks = triton.cdiv(count, TILE.value), triton.cdiv(width, block)
    partials = grad.new_empty(tiles, width, dtype=torch.float32)
    runs = (partials, grad, slots, order, bags, scales, winners, torch.searchsorted(slots, slots, right=True))
    with on_device(grad):
        if tiles > 1:
            embedding_partials_kernel[tiles - 1, column_blocks](*runs, width, skip, BLOCK_D=block)
        embedding_sums_kernel[count, column_blocks](
            sums, *runs, len(sums), width, skip, int(mean), BLOCK_D=block
        )
