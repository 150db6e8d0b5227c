"""What the two scans share: how a team divides a step, and the product inside the time loop."""

from __future__ import annotations

from typing import NamedTuple

from fusedrnn.cpu.packing import Matrix, pack_panel
from fusedrnn.cpu.product import DEPTH, PANEL, ROWS, multiply_tile
from fusedrnn.cpu.team import Floats, Team, at, device_function, given, share, wait
from fusedrnn.cpu.vectors import LANES, stack_floats

_WEIGHTS_PER_ROW = 100_000  # see `divide`
_FAR_WEIGHTS = 1 << 20  # from here a member's weights may leave the caches, and are fetched a panel ahead
_ROW_BLOCK = 24 * ROWS
_LEFT_FLOATS = 16_384  # of the left operand, kept near while the panels pass by
_PANEL_FLOATS = DEPTH * PANEL


class Share(NamedTuple):
    """A member owns some rows, and part number `part` of their columns, for the whole sequence."""

    first_row: int
    last_row: int
    part: int
    parts: int


@device_function
def divide(team: Team, rows: int, blocks: int, weights: int) -> Share:
    """Divide by rows if each member gets enough to repay its reading all the weights at every step.

    Members then share no cache line and no barrier. Otherwise divide by columns, as far as their
    `blocks` go, so that each keeps its part of the weights in its own cache.
    """
    parts = 1
    if rows < team.size * max(4, weights // _WEIGHTS_PER_ROW):
        for count in range(2, min(team.size, blocks) + 1):
            parts = count if team.size % count == 0 else parts
    group, part = divmod(team.member, parts)
    groups = team.size // parts
    return Share(rows * group // groups, rows * (group + 1) // groups, part, parts)


@device_function
def columns_of(own: Share, width: int, block: int) -> tuple[int, int]:
    """The start, a multiple of `block`, and the stop of this member's columns."""
    blocks = (width + block - 1) // block
    return blocks * own.part // own.parts * block, min(width, blocks * (own.part + 1) // own.parts * block)


@device_function
def exchange(team: Team, own: Share) -> None:
    """Wait until the other parts of this member's rows are written."""
    if own.parts > 1:
        wait(team)


@device_function
def pack(team: Team, matrix: Matrix, packed: Floats) -> None:
    if given(packed):
        vectors = (matrix.width + LANES - 1) // LANES * matrix.groups
        first, last = share(team, (vectors * LANES + PANEL - 1) // PANEL)
        for panel in range(first, last):
            pack_panel(matrix, panel, 0, matrix.depth, at(packed, panel * PANEL * matrix.depth))


@device_function
def multiply(
    left: Floats,
    left_stride: int,
    rows: tuple[int, int],
    matrix: Matrix,
    packed: Floats,
    columns: tuple[int, int],
    out: Floats,
    out_stride: int,
    step: int,
) -> None:
    """out[rows, columns] = left[rows] @ matrix, with the columns in packed order and whole panels.

    Without `packed`, each panel is packed as it is needed, which suits a call of a step or two.
    """
    spare = stack_floats(_PANEL_FLOATS)
    first = columns[0] * matrix.groups // PANEL
    last = ((columns[1] + LANES - 1) // LANES * LANES * matrix.groups + PANEL - 1) // PANEL
    far = given(packed) and (last - first) * PANEL * matrix.depth > _FAR_WEIGHTS
    for top in range(rows[0], rows[1] if columns[0] < columns[1] else 0, _ROW_BLOCK):
        height = min(_ROW_BLOCK, rows[1] - top)
        tiles = (height + ROWS - 1) // ROWS
        short, taller = divmod(height, tiles)  # even tiles: a thin last one would be slow
        most = max(DEPTH, _LEFT_FLOATS // height) if given(packed) and tiles <= 2 else DEPTH
        slabs = (matrix.depth + most - 1) // most
        for slab in range(slabs):
            k = matrix.depth * slab // slabs
            depth = matrix.depth * (slab + 1) // slabs - k
            for index in range(first, last):
                # Going back and forth starts each step on the panels that the cache still holds.
                panel = first + last - 1 - index if step & 1 and slabs == 1 else index
                weights = at(packed, (panel * matrix.depth + k) * PANEL)
                if not given(packed):
                    weights = spare
                    pack_panel(matrix, panel, k, depth, spare)
                row, pace = top, (PANEL + tiles - 1) // tiles if far else 0
                ahead = at(weights, (-PANEL if step & 1 and slabs == 1 else PANEL) * matrix.depth)
                for tile in range(tiles):
                    count = short + (tile < taller)
                    source, target = (
                        at(left, row * left_stride + k),
                        at(out, row * out_stride + panel * PANEL),
                    )
                    multiply_tile(
                        count, source, left_stride, weights, depth, target, out_stride, k > 0, ahead, pace
                    )
                    row, ahead = row + count, at(ahead, pace * depth)
