"""Ranks the launch modes and tiles of an LSTM scan, as a pure function of the shape and the card."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fusedrnn.kernels.lstm.tiles import Tiles
from fusedrnn.kernels.runtime.device import Card
from fusedrnn.kernels.runtime.product_plan import (
    BARRIER_TIME,
    MOST_GROUPS,
    SPARE_SHARED_BYTES,
    chunk_for,
    for_residence,
    product_time,
)
from fusedrnn.kernels.runtime.tiling import RESIDENT, STEPWISE, STREAMING, Plan, ProductTiles, cdiv, round_up
from fusedrnn.records.scan import NO_CLIP, SPLIT

# With `product_time`, these model one program's step, in microseconds. The model is calculated, not fitted,
# so it only picks the few plans that `auto` then times.
_CELLS_PER_TIME = 2e3
_FEW = 3


class Problem(NamedTuple):
    """All that decides a scan's tiles. T is not part of it."""

    backward: bool
    directions: int
    rows: int
    H: int
    R: int
    projected: bool
    item_bytes: int
    tf32: bool
    clip_mode: int = NO_CLIP

    def shape_class(self) -> "Problem":
        """Problems whose rows round up to the same power of two are timed as one."""
        return _shape_class(self)

    def plans(self, card: Card | None, first: str | None = None) -> tuple[Plan, ...]:
        return plans(self, card, first)

    def rivals(self, card: Card | None) -> tuple[Plan, ...]:
        return plans(self, card)[:-1]


@functools.lru_cache(maxsize=4096)
def _shape_class(problem: Problem) -> Problem:
    return problem._replace(rows=1 << (problem.rows - 1).bit_length())


@functools.lru_cache(maxsize=4096)
def plans(problem: Problem, card: Card | None, first: str | None = None) -> tuple[Plan, ...]:
    """The few best plans, among them a streaming one, and then a stepwise one. `first` names one to lead."""
    if card is None:
        streaming = _interpreted(problem)
        return streaming, _stepwise(problem, streaming)
    by_name: dict[str, Plan] = {}
    for plan in sorted(candidates(problem, card), key=lambda plan: step_time(problem, card, plan)):
        by_name.setdefault(plan.name, plan)
    ranked = sorted(by_name.values(), key=lambda plan: plan.name != first)
    streaming = next(plan for plan in ranked if plan.tiles.MODE == STREAMING)
    best = ranked[:_FEW] if streaming in ranked[:_FEW] else [*ranked[: _FEW - 1], streaming]
    return *best, _stepwise(problem, streaming)


def _interpreted(problem: Problem) -> Plan:
    """The interpreter runs programs in turn, so a group has one program, and its tiles are large."""
    rows, width = _power_of_two(problem.rows, 16, 128), _power_of_two(problem.H, 16, 512)
    return Plan(_streaming_tiles(problem, rows, width, width, width, 1), 1, 1, 4, 1)


def _stepwise(problem: Problem, streaming: Plan) -> Plan:
    tiles = dataclasses.replace(streaming.tiles, MODE=STEPWISE)
    groups = min(cdiv(problem.rows, tiles.BLOCK_B), MOST_GROUPS)
    return Plan(tiles, tiles.MOST_SLICES, groups, streaming.warps, 1)


def candidates(problem: Problem, card: Card) -> Iterator[Plan]:
    """Every cooperative plan that fits the card, with at most one program for each SM."""
    room = card.sm_count // problem.directions
    free_bytes = card.shared_bytes - SPARE_SHARED_BYTES
    for tiles in _tilings(problem, card, RESIDENT) if _tensor_cores(problem, card) else ():
        if tiles.MOST_SLICES <= room and (plan := _resident(problem, tiles, room, free_bytes)):
            yield plan
    for tiles in _tilings(problem, card, STREAMING):
        chunk = tiles.RECURRENT.CHUNK
        tallest = max(product.WEIGHT_ROWS for _, product in _products(tiles))
        stage_bytes = (tallest + tiles.BLOCK_B) * chunk * problem.item_bytes
        if problem.backward and problem.projected:  # each float32 partial sum is staged too
            stage_bytes += tiles.SPLIT_K * tiles.BLOCK_B * chunk * 4
        if stage_bytes > free_bytes:
            continue
        warps, stages = 8 if _largest_tile(tiles) > 1024 else 4, min(4, free_bytes // stage_bytes)
        for groups in range(1, min(cdiv(problem.rows, tiles.BLOCK_B), room) + 1):
            yield Plan(tiles, min(tiles.MOST_SLICES, room // groups), groups, warps, stages)


def _resident(problem: Problem, tiles: Tiles, room: int, free_bytes: int) -> Plan | None:
    """These tiles with their weights in shared memory, if they fit and leave no warp idle."""
    products = [product for _, product in _products(tiles)]
    free_bytes -= sum(product.WEIGHT_ROWS * product.DEPTH for product in products) * problem.item_bytes
    # A thread has registers for this many cells. The split clip holds a step's gates across one more barrier.
    most_cells = 4 if problem.clip_mode == SPLIT else 8
    for warps in (8, 4) if _largest_tile(tiles) > 2048 else (4,):
        if tiles.BLOCK_B * tiles.BLOCK_H > most_cells * 32 * warps:
            continue
        resident = [for_residence(product, warps, problem.item_bytes, free_bytes) for product in products]
        recurrent, projection = resident[0], resident[-1]
        if recurrent is None or projection is None:
            continue
        # Two long chains of dots spill unless each loads its whole operand first.
        if problem.projected and not (recurrent.preloads and projection.preloads):
            continue
        tiles = dataclasses.replace(
            tiles, MODE=RESIDENT, RECURRENT=recurrent, PROJECTION=projection if problem.projected else None
        )
        groups = min(cdiv(problem.rows, tiles.BLOCK_B), room // tiles.MOST_SLICES)
        return Plan(tiles, tiles.MOST_SLICES, groups, warps, 1)
    return None


def _tilings(problem: Problem, card: Card, mode: str) -> Iterator[Tiles]:
    """The sizes of tile that stay within a thread's 255 registers in this launch mode."""
    if not _tensor_cores(problem, card):
        most_cells = 256
    elif problem.backward and problem.projected:
        most_cells = 1024 if mode == RESIDENT else 512
    elif problem.projected and card.arch != 90:  # other cards' dots take both operands from registers
        most_cells = 1024
    else:
        most_cells = 2048
    splits = (1, 4) if problem.backward else (1,)
    chunk = chunk_for(min(problem.H, problem.R), problem.item_bytes, mode, _tensor_cores(problem, card))
    for rows, cells, split_k in itertools.product((16, 32, 64, 128), (16, 32, 64), splits):
        half_empty = rows >= 2 * max(problem.rows, 9) or cells >= 2 * max(problem.H, 9)
        if rows * cells > most_cells or half_empty:
            continue
        columns = cells * split_k
        if problem.projected:  # the state gets as many slices as the cells, if those are wide enough
            columns = _power_of_two(cdiv(problem.R * split_k, cdiv(problem.H, cells)), 16, 4 * cells)
        yield _streaming_tiles(problem, rows, cells, columns, chunk, split_k)


def _streaming_tiles(
    problem: Problem, rows: int, cells: int, columns: int, chunk: int, split_k: int
) -> Tiles:
    def product(weight_rows: int, depth: int) -> ProductTiles:
        return ProductTiles(rows, weight_rows, depth, chunk, problem.tf32)

    H_depth, R_depth = round_up(problem.H, chunk), round_up(problem.R, chunk)
    if problem.backward:
        recurrent, projection = product(columns, 4 * H_depth // split_k), product(cells, R_depth)
    else:
        recurrent, projection = product(4 * cells, R_depth), product(columns, H_depth)
    return Tiles(
        BACKWARD=problem.backward,
        H=problem.H,
        R=problem.R,
        CLIP_MODE=problem.clip_mode,
        MODE=STREAMING,
        BLOCK_B=rows,
        BLOCK_H=cells,
        BLOCK_R=columns,
        SPLIT_K=split_k,
        DEPTH_MULTIPLE=chunk,
        RECURRENT=recurrent,
        PROJECTION=projection if problem.projected else None,
    )


def step_time(problem: Problem, card: Card, plan: Plan) -> float:
    tiles = plan.tiles
    time = tiles.PHASES * BARRIER_TIME * (1 if plan.group_size > 1 else 0.3)
    time += cdiv(tiles.H_SLICES, plan.group_size) * tiles.BLOCK_B * tiles.BLOCK_H / _CELLS_PER_TIME
    for slices, product in _products(tiles):
        each = product_time(product, plan, problem.rows, problem.item_bytes, _tensor_cores(problem, card))
        time += cdiv(slices, plan.group_size) * each
    return time * cdiv(cdiv(problem.rows, tiles.BLOCK_B), plan.groups)


def _products(tiles: Tiles) -> list[tuple[int, ProductTiles]]:
    """The products of a step, each with the number of slices into which a group divides it."""
    by_state, by_cells = tiles.R_SLICES * tiles.SPLIT_K, tiles.H_SLICES
    products = [(by_state if tiles.BACKWARD else by_cells, tiles.RECURRENT)]
    if tiles.PROJECTION is not None:
        products.append((by_cells if tiles.BACKWARD else by_state, tiles.PROJECTION))
    return products


def _largest_tile(tiles: Tiles) -> int:
    """The elements in the largest of a program's results: the gates, or a product."""
    return tiles.BLOCK_B * max(4 * tiles.BLOCK_H, *(product.WEIGHT_ROWS for _, product in _products(tiles)))


def _tensor_cores(problem: Problem, card: Card) -> bool:
    return card.arch >= 80 and (problem.item_bytes == 2 or problem.tf32)


def _power_of_two(n: int, least: int, most: int) -> int:
    return min(most, max(least, 1 << (n - 1).bit_length()))
