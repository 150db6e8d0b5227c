"""Ranks the launch modes and tiles of a generated scan, as a pure function of the loop, B and the card."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fusedrnn.kernels.runtime.device import Card
from fusedrnn.kernels.runtime.product_plan import for_residence, product_time
from fusedrnn.kernels.runtime.tiling import (
    RESIDENT,
    STEPWISE,
    STREAMING,
    Plan,
    ProductTiles,
    cdiv,
    power_of_two,
    round_up,
)
from fusedrnn.kernels.scan.schedule import DEEPEST_CHUNK, Schedule
from fusedrnn.kernels.scan.spans import loaded, passes_of, stored
from fusedrnn.kernels.scan.tiles import Tiles

# With `product_time`, these model one program's step, in microseconds. The model is calculated, not fitted.
_BARRIER_TIME = 1.8
_TURN_TIME = 0.3  # a turn of passes whose values come from memory
_ACCESSES_PER_TIME = 4e3  # elements that a warp's passes load or store

_SPARE_SHARED_BYTES = 24 * 1024  # for the compiler's layout changes and reductions
_MOST_GROUPS = 65535  # CUDA's limit on the grid's second axis
_EARLY_REGISTERS = 64  # of each thread's, for what a phase loads before it is needed
_HELD_REGISTERS = 160  # of each thread's, for the tiles that a resident program loads and stores


class Shape(NamedTuple):
    """All that decides a scan's tiles. T is not part of it."""

    schedule: Schedule
    rows: int
    item_bytes: int
    tf32: bool


def ranked(shape: Shape, card: Card | None) -> list[Plan]:
    """The plans that run all the steps in one launch, the fastest first. Each has a name of its own."""
    if card is None:
        return [_interpreted(shape, stepwise=False)]
    if shape.schedule.products:
        plans = sorted(candidates(shape, card), key=lambda plan: _step_time(shape, card, plan))
    else:
        plans = list(_without_products(shape, card))
    by_name: dict[str, Plan] = {}
    for plan in plans:
        by_name.setdefault(plan.name, plan)
    return list(by_name.values())


def stepwise(shape: Shape, card: Card | None) -> Plan:
    """The last resort: the smallest tiles, and no program that waits for another."""
    if card is None:
        return _interpreted(shape, stepwise=True)
    products = _product_tiles(shape, card, STREAMING, 16, 16)
    tiles = _tiles(shape, STEPWISE, 16, 16, products, 16, threads=256, per_thread=2)
    programs = tiles.MOST_SLICES if shape.schedule.by_columns else max(tiles.MOST_SLICES, 16)
    return Plan(tiles, programs, min(cdiv(shape.rows, 16), _MOST_GROUPS), 8, 1)


def pressure(plan: Plan) -> tuple[float, float]:
    """The elements that a thread holds of a slice, and of a tile of whole rows."""
    tiles, threads = plan.tiles, 32 * plan.warps
    return tiles.BLOCK_B * tiles.BLOCK_H / threads, tiles.PASS_ROWS * tiles.PASS_COLUMNS / threads


def candidates(shape: Shape, card: Card) -> Iterator[Plan]:
    """For a loop with products, every cooperative plan that fits the card, with one program for each SM."""
    schedule, tensor_cores = shape.schedule, _tensor_cores(shape, card)
    room = card.sm_count // (1 + len(schedule.heads.others))
    widest = max(each.piece_width for each in schedule.products)
    most_pieces = max(sum(power_of_two(x.pieces) for x in phase.products) for phase in schedule.phases)
    for rows, columns in itertools.product((16, 32, 64, 128), (16, 32, 64, 128)):
        sums = rows * columns * (most_pieces if schedule.by_columns else 1)
        too_large = sums > 8192 or rows * columns > (2048 if tensor_cores else 256)
        half_empty = rows >= 2 * max(shape.rows, 9) or columns >= 2 * max(widest, 9)
        if (too_large or half_empty) and (rows, columns) != (16, 16):
            continue
        for mode, warps in itertools.product((RESIDENT, STREAMING) if tensor_cores else (STREAMING,), (4, 8)):
            if warps == 4 and sums > (2048 if mode == RESIDENT else 1024):
                continue
            yield from _plans_of_tile(shape, card, room, mode, rows, columns, warps)


def _plans_of_tile(
    shape: Shape, card: Card, room: int, mode: str, rows: int, columns: int, warps: int
) -> Iterator[Plan]:
    schedule, free_bytes = shape.schedule, card.shared_bytes - _SPARE_SHARED_BYTES
    products, slices = _product_tiles(shape, card, mode, rows, columns), _most_slices(schedule, columns)
    most_groups = min(cdiv(shape.rows, rows), room)
    if mode == RESIDENT:
        free_bytes -= sum(product.WEIGHT_ROWS * product.DEPTH for product in products) * shape.item_bytes
        each_free = free_bytes // max(len(phase.products) for phase in schedule.phases)
        resident = [for_residence(product, warps, shape.item_bytes, each_free) for product in products]
        held = _held_tiles(schedule) * rows * columns / (32 * warps) if schedule.by_columns else 0
        if None in resident or slices > room or held > _HELD_REGISTERS:
            return
        products, stages = tuple(filter(None, resident)), 1
        group_counts = [min(most_groups, room // slices)]
    else:
        stage_bytes = max((x.WEIGHT_ROWS + rows) * x.CHUNK * shape.item_bytes for x in products)
        stages = min(4, free_bytes // stage_bytes)
        group_counts = list(range(1, most_groups + 1)) if stages else []
    by_pass_rows: dict[tuple[int, int], Tiles] = {}
    for groups, per_thread in itertools.product(group_counts, (4,) if schedule.by_columns else (16, 8, 4, 2)):
        programs = min(slices, room // groups)
        key = power_of_two(cdiv(rows, programs)), per_thread
        if key not in by_pass_rows:
            by_pass_rows[key] = _tiles(shape, mode, rows, columns, products, programs, 32 * warps, per_thread)
        yield Plan(by_pass_rows[key], programs, groups, warps, stages)


def _without_products(shape: Shape, card: Card) -> Iterator[Plan]:
    """No program waits for another, so there may be any number. Each takes as few rows as fill its warps."""
    schedule, width = shape.schedule, power_of_two(shape.schedule.phases[0].width)
    if schedule.by_columns:
        columns = min(width, 128)
        rows = 128 // columns
        for mode in (RESIDENT, STREAMING):
            tiles = _tiles(shape, mode, rows, columns, (), 1, threads=128, per_thread=1)
            yield Plan(tiles, tiles.MOST_SLICES, min(cdiv(shape.rows, rows), _MOST_GROUPS), 4, 1)
        return
    rows, warps = cdiv(128, width), 4 if width <= 512 else 8
    for per_thread in (16, 8, 4, 2):
        tiles = _tiles(shape, STREAMING, rows, 1, (), 1, 32 * warps, per_thread)
        yield Plan(tiles, 1, min(cdiv(shape.rows, rows), _MOST_GROUPS), warps, 1)


def _interpreted(shape: Shape, stepwise: bool) -> Plan:
    """The interpreter runs programs in turn, so a group has one program, and its tiles are large."""
    width = max(phase.width for phase in shape.schedule.phases)
    rows, columns = (min(max(power_of_two(n), 16), most) for n, most in ((shape.rows, 64), (width, 256)))
    mode = STEPWISE if stepwise else RESIDENT if _most_slices(shape.schedule, columns) == 1 else STREAMING
    products = _product_tiles(shape, None, mode, rows, columns)
    products = tuple(dataclasses.replace(product, RESIDENT=mode == RESIDENT) for product in products)
    return Plan(_tiles(shape, mode, rows, columns, products, 1, threads=rows, per_thread=1024), 1, 1, 4, 1)


def _tiles(
    shape: Shape,
    mode: str,
    rows: int,
    columns: int,
    products: tuple[ProductTiles, ...],
    programs: int,
    threads: int,
    per_thread: int,
) -> Tiles:
    """Where `programs` divide a tile by rows, a thread takes at most `per_thread` elements at once."""
    schedule, pass_rows, pass_columns = shape.schedule, 1, 1
    if not schedule.by_columns:
        widest = max(phase.width for phase in schedule.phases if phase.by_rows)
        pass_columns = min(power_of_two(widest), threads * per_thread)
        pass_rows = min(power_of_two(cdiv(rows, programs)), threads * per_thread // pass_columns)
    return Tiles(
        LOOP=schedule.digest,
        MODE=mode,
        PHASES=len(schedule.phases),
        BLOCK_B=rows,
        BLOCK_H=columns,
        MOST_SLICES=_most_slices(schedule, columns),
        ADJACENT=schedule.adjacent,
        PRODUCTS=products,
        PASS_ROWS=pass_rows,
        PASS_COLUMNS=pass_columns,
        EARLY_ELEMENTS=_EARLY_REGISTERS * threads,
    )


def _product_tiles(
    shape: Shape, card: Card | None, mode: str, rows: int, columns: int
) -> tuple[ProductTiles, ...]:
    products = []
    for each in shape.schedule.products:
        chunk = _chunk(shape, card, mode, each.depth)
        weight_rows = power_of_two(each.pieces) * columns
        products.append(ProductTiles(rows, weight_rows, round_up(each.depth, chunk), chunk, shape.tf32))
    return tuple(products)


def _chunk(shape: Shape, card: Card | None, mode: str, depth: int) -> int:
    """The deepest dot that suits the launch mode, and does not pad the depth by more than a seventh."""
    if card is None:
        return min(max(power_of_two(depth), 16), DEEPEST_CHUNK)
    row_bytes = 256 if mode == RESIDENT else 128
    for chunk in (DEEPEST_CHUNK, 64, 32) if _tensor_cores(shape, card) else ():
        if chunk * shape.item_bytes <= row_bytes and round_up(depth, chunk) - depth <= max(depth // 7, 15):
            return chunk
    return 16


def _step_time(shape: Shape, card: Card, plan: Plan) -> float:
    schedule, tiles = shape.schedule, plan.tiles
    rate = _ACCESSES_PER_TIME * plan.warps
    time = (tiles.PHASES - 1) * _BARRIER_TIME * (1 if plan.group_size > 1 else 0.3)
    for phase in schedule.phases:
        if phase.by_rows:
            turns = cdiv(cdiv(min(tiles.BLOCK_B, shape.rows), tiles.PASS_ROWS), plan.group_size)
            chunks = sum(
                cdiv(x.width, tiles.PASS_COLUMNS) for x in phase.passes if x.width > tiles.PASS_COLUMNS
            )
            elements = tiles.PASS_ROWS * phase.elements
            time += turns * ((1 + chunks) * _TURN_TIME + elements / rate)
            continue
        each = 0 if tiles.RESIDENT else _TURN_TIME
        each += tiles.BLOCK_B * tiles.BLOCK_H * phase.elements / phase.width / rate
        for product in phase.products:
            product_tiles = tiles.PRODUCTS[product.number]
            each += product_time(
                product_tiles, plan, shape.rows, shape.item_bytes, _tensor_cores(shape, card)
            )
        time += cdiv(cdiv(phase.width, tiles.BLOCK_H), plan.group_size) * each
    return time * cdiv(cdiv(shape.rows, tiles.BLOCK_B), plan.groups)


def _held_tiles(schedule: Schedule) -> int:
    passes = passes_of(schedule.loop)
    return sum(span.width > 1 for span in loaded(*passes) + stored(*passes, mode="add"))


def _most_slices(schedule: Schedule, columns: int) -> int:
    return max((cdiv(phase.width, columns) for phase in schedule.phases if not phase.by_rows), default=1)


def _tensor_cores(shape: Shape, card: Card) -> bool:
    return card.arch >= 80 and (shape.item_bytes == 2 or shape.tf32)
