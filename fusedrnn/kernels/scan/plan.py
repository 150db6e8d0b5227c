"""Ranks the launch modes and tiles of a generated scan, as a pure function of the loop, B and the card."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fusedrnn.kernels.runtime.device import Card
from fusedrnn.kernels.runtime.product_plan import (
    BARRIER_TIME,
    DEEPEST_CHUNK,
    MOST_GROUPS,
    SPARE_SHARED_BYTES,
    chunk_for,
    for_residence,
    product_time,
)
from fusedrnn.kernels.runtime.tiling import (
    RESIDENT,
    STEPWISE,
    STREAMING,
    WEIGHTS_LEFT,
    Plan,
    ProductTiles,
    cdiv,
    power_of_two,
    round_up,
)
from fusedrnn.kernels.scan.schedule import Schedule
from fusedrnn.kernels.scan.spans import Span, loaded, stored
from fusedrnn.kernels.scan.tiles import LOCAL, ONE_ROW, STRIPS, Tiles

# With `product_time`, these model one program's step, in microseconds. The model is calculated, not fitted.
_TURN_TIME = 0.3  # a turn of passes whose values come from memory
_ACCESSES_PER_TIME = 4e3  # elements that a warp's passes load or store

_EARLY_REGISTERS = 64  # of each thread's, for what a phase loads before it is needed
_HELD_REGISTERS = 160  # of each thread's, for the tiles that a resident program loads and stores
_WEIGHT_REGISTERS = 48  # of each thread's, in a program that has one row. The largest may use twice as many
_WARPS_ON_AN_SM = 16  # that have room at once, with 128 registers a thread
_MOST_STEPS_AHEAD = 8  # the cheapest steps take about this many to last one trip to memory
_STRIP_WIDTH = 16  # the places that a strip should have
_STRIP_ELEMENTS = 512  # and the elements that its tile should have


class Shape(NamedTuple):
    """All that decides a scan's tiles. T is not part of it."""

    schedule: Schedule
    rows: int
    item_bytes: int
    tf32: bool


def ranked(shape: Shape, card: Card | None) -> list[Plan]:
    """The plans that run all the steps in one launch, the fastest first. Each has a name of its own."""
    if shape.schedule.strips:
        return _of_strips(shape, card)
    if card is None:
        return [_interpreted(shape, stepwise=False)]
    if shape.schedule.products:
        plans = sorted(candidates(shape, card), key=lambda plan: _step_time(shape, card, plan))
    else:
        plans = list(_without_products(shape, card))
    by_name: dict[str, Plan] = {}
    for plan in *_local(shape, card), *plans:
        by_name.setdefault(plan.name, plan)
    return list(by_name.values())


def stepwise(shape: Shape, card: Card | None) -> Plan:
    """The last resort: the smallest tiles, and no program that waits for another."""
    if shape.schedule.strips:
        return _of_strips(shape, card)[-1]
    if card is None:
        return _interpreted(shape, stepwise=True)
    products = _product_tiles(shape, card, STREAMING, 16, 16)
    tiles = _tiles(shape, STEPWISE, 16, 16, products, 16, threads=256, per_thread=2)
    programs = tiles.MOST_SLICES if shape.schedule.by_columns else max(tiles.MOST_SLICES, 16)
    return Plan(tiles, programs, min(cdiv(shape.rows, 16), MOST_GROUPS), 8, 1)


def pressure(plan: Plan) -> tuple[float, float]:
    """The elements that a thread holds of a slice, and of a tile of whole rows."""
    tiles, threads = plan.tiles, 32 * plan.warps
    return tiles.BLOCK_B * tiles.BLOCK_H / threads, tiles.PASS_ROWS * tiles.PASS_COLUMNS / threads


def candidates(shape: Shape, card: Card) -> Iterator[Plan]:
    """For a loop with products, every cooperative plan that fits the card, with one program for each SM."""
    schedule, tensor_cores = shape.schedule, _tensor_cores(card)
    room = card.sm_count // (1 + len(schedule.heads.others))
    widest = max(each.piece_width for each in schedule.products)
    most_pieces = max(sum(power_of_two(x.pieces) for x in phase.products) for phase in schedule.phases)
    for rows, columns in itertools.product((16, 32, 64, 128), (16, 32, 64, 128)):
        sums = rows * columns * most_pieces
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
    schedule, free_bytes = shape.schedule, card.shared_bytes - SPARE_SHARED_BYTES
    products, slices = _product_tiles(shape, card, mode, rows, columns), _most_slices(schedule, columns)
    most_groups = min(cdiv(shape.rows, rows), room)
    if mode == RESIDENT:
        free_bytes -= sum(x.WEIGHT_ROWS * x.DEPTH * x.PARTS for x in products) * shape.item_bytes
        each_free = free_bytes // max(len(phase.products) for phase in schedule.phases)
        resident = [for_residence(product, warps, shape.item_bytes, each_free) for product in products]
        held = _held_tiles(schedule) * rows * columns / (32 * warps) if schedule.by_columns else 0
        if None in resident or slices > room or held > _HELD_REGISTERS:
            return
        products, stages = tuple(filter(None, resident)), 1
        group_counts = [min(most_groups, room // slices)]
    else:
        stage_bytes = max((x.WEIGHT_ROWS + rows) * x.CHUNK * x.PARTS for x in products) * shape.item_bytes
        stages = min(4, free_bytes // stage_bytes)
        group_counts = list(range(1, most_groups + 1)) if stages else []
    made: dict[tuple[int, int, bool], Tiles] = {}
    sizes = [(per_thread, False) for per_thread in ((4,) if schedule.by_columns else (16, 8, 4, 2))]
    sizes += [(per_thread, True) for per_thread in (32, 16, 8, 4) if schedule.may_repeat]
    for groups, (per_thread, repeats) in itertools.product(group_counts, sizes):
        programs = min(slices, room // groups)
        sharing = 1 if repeats else programs  # the programs among which a tile's rows are divided
        key = power_of_two(cdiv(rows, sharing)), per_thread, repeats
        if key not in made:
            tiles = _tiles(shape, mode, rows, columns, products, sharing, 32 * warps, per_thread)
            made[key] = dataclasses.replace(tiles, REPEATS=repeats)
        if not repeats or made[key].PASS_ROWS * schedule.phases[0].elements <= _HELD_REGISTERS * 32 * warps:
            yield Plan(made[key], programs, groups, warps, stages)


def _without_products(shape: Shape, card: Card) -> Iterator[Plan]:
    """No program waits for another, so there may be any number. Each takes as few rows as fill its warps."""
    schedule, width = shape.schedule, power_of_two(shape.schedule.phases[0].width)
    if schedule.by_columns:
        columns = min(width, 128)
        rows, inputs = 128 // columns, len(schedule.inputs(*schedule.loop.passes))
        for mode in (RESIDENT, STREAMING):
            tiles = _tiles(shape, mode, rows, columns, (), 1, threads=128, per_thread=1)
            tiles = dataclasses.replace(tiles, STEPS_AHEAD=_steps_ahead(inputs))
            yield Plan(tiles, tiles.MOST_SLICES, min(cdiv(shape.rows, rows), MOST_GROUPS), 4, 1)
        return
    rows, warps = cdiv(128, width), 4 if width <= 512 else 8
    for per_thread in (16, 8, 4, 2):
        tiles = _tiles(shape, STREAMING, rows, 1, (), 1, 32 * warps, per_thread)
        yield Plan(tiles, 1, min(cdiv(shape.rows, rows), MOST_GROUPS), warps, 1)


def _of_strips(shape: Shape, card: Card | None) -> list[Plan]:
    """Narrow strips give the card many programs, and wide ones leave fewer copies of a sum across strips."""
    loop = shape.schedule.loop
    if card is None:
        return [strip_plan(shape, min(power_of_two(shape.rows), 16), 4096, 4)]
    axes = len(loop.strips or ())
    whole, inner = (max(math.prod(map(power_of_two, x.shape[n:])) for x in loop.passes) for n in (0, axes))
    wanted = min(whole, max(_STRIP_WIDTH * inner, _STRIP_ELEMENTS))
    warps = min(cdiv(wanted, 32 * 8), 8)
    sizes = dict.fromkeys(min(wanted, 32 * warps * per_thread) for per_thread in (16, 8, 4, 2))
    return [strip_plan(shape, 1, elements, warps) for elements in sizes]


def strip_plan(shape: Shape, rows: int, elements: int, warps: int) -> Plan:
    """A tile has this many elements of each row. The strip axes get what the other axes leave."""
    loop, sizes, blocks = shape.schedule.loop, shape.schedule.loop.strips or (), list[int]()
    room = elements // max(math.prod(map(power_of_two, work.shape[len(sizes) :])) for work in loop.passes)
    for size in reversed(sizes):
        blocks.insert(0, min(power_of_two(size), max(room, 1)))
        room //= blocks[0]
    tiles = _tiles(shape, STRIPS, rows, 1, (), 1, 1, 1)
    tiles = dataclasses.replace(tiles, PASS_ROWS=rows, PASS_COLUMNS=elements, STRIP=tuple(blocks))
    groups = min(power_of_two(cdiv(shape.rows, rows)), MOST_GROUPS)
    return Plan(tiles, math.prod(map(cdiv, sizes, blocks)), groups, warps, 1)


def _local(shape: Shape, card: Card) -> list[Plan]:
    """The plans in which a program holds all the weights, if they fit. No exchange could be as fast.

    A program with one row keeps them in registers, and needs no tensor cores. That is the faster way as long
    as the card has room for all such programs at once. Otherwise they lie in shared memory.
    """
    schedule, rows = shape.schedule, shape.rows * (1 + len(shape.schedule.heads.others))
    if not schedule.loop.plain:
        return []
    if schedule.by_columns and not schedule.products:
        return []  # its columns can be spread over the card too
    one_row = [plan for warps in (1, 2, 4, 8) if (plan := _local_plan(shape, card, 1, 1, warps))][:1]
    if schedule.products and not _tensor_cores(card):
        return one_row
    spread, columns = power_of_two(cdiv(rows, card.sm_count)), 16 if schedule.products else 1
    sizes = [(count, warps) for count in (64, 32, 16, 8, 4, 2, 1) for warps in (4, 8) if count <= spread]
    tiled = [plan for count, warps in sizes if (plan := _local_plan(shape, card, count, columns, warps))][:2]
    has_room = one_row and rows * one_row[0].warps <= _WARPS_ON_AN_SM * card.sm_count
    return one_row + tiled if has_room else tiled + one_row


def _local_plan(shape: Shape, card: Card, rows: int, least_columns: int, warps: int) -> Plan | None:
    """None if a program cannot hold that much. Tiles of 16 columns or more go to the tensor cores."""
    schedule, threads, passes = shape.schedule, 32 * warps, shape.schedule.loop.passes
    parts, form = (_parts(shape, card), WEIGHTS_LEFT) if least_columns > 1 else (1, ONE_ROW)
    # The weights are packed with no padding, and `Schedule.weight_blocks` says how they are divided.
    products = [
        ProductTiles(rows, 0, x.depth, 1, shape.tf32, True, form, PARTS=parts) for x in schedule.products
    ]
    tiles = _tiles(shape, LOCAL, rows, least_columns, tuple(products), 1, threads, per_thread=1)

    def registers(*spans: Span) -> int:
        return sum(cdiv(rows * tiles.padded(span.width), threads) for span in spans)

    weights = sum(math.prod(tiles.padded_block(*block)) for block in schedule.weight_blocks)
    room = (card.shared_bytes - SPARE_SHARED_BYTES) // (parts * shape.item_bytes)
    if form == ONE_ROW:
        room = threads * _WEIGHT_REGISTERS * (2 if warps == 8 else 1)
    spans = loaded(*passes) + stored(*passes, mode="add")
    needs_warps = warps < 8 and max(map(registers, spans), default=0) > (2 if rows == 1 else 8)
    # A tile that is too large for the registers makes way for one with fewer rows.
    if weights > room or needs_warps or registers(*spans) > _HELD_REGISTERS // (2 if rows > 1 else 1):
        return None
    ahead = _steps_ahead(registers(*schedule.inputs(*passes)))
    tiles = dataclasses.replace(tiles, PASS_ROWS=1, PASS_COLUMNS=1, STEPS_AHEAD=ahead)
    # Calls with about as many rows get the same plan, which is then checked once.
    return Plan(tiles, 1, min(power_of_two(cdiv(shape.rows, rows)), MOST_GROUPS), warps, 1)


def _steps_ahead(registers_per_step: int) -> int:
    """A thread holds the inputs of two such stretches: the one under way, and the next."""
    return max(1, min(_MOST_STEPS_AHEAD, _EARLY_REGISTERS // max(1, 2 * registers_per_step)))


def _interpreted(shape: Shape, stepwise: bool) -> Plan:
    """The interpreter runs programs in turn, so a group has one program, and its tiles are large."""
    width = max(phase.width for phase in shape.schedule.phases)
    rows, columns = (min(max(power_of_two(n), 16), most) for n, most in ((shape.rows, 64), (width, 256)))
    mode = STEPWISE if stepwise else RESIDENT if _most_slices(shape.schedule, columns) == 1 else STREAMING
    products = _product_tiles(shape, None, mode, rows, columns)
    products = tuple(dataclasses.replace(product, RESIDENT=mode == RESIDENT) for product in products)
    tiles = _tiles(shape, mode, rows, columns, products, 1, threads=rows, per_thread=1024)
    return Plan(dataclasses.replace(tiles, STEPS_AHEAD=2), 1, 1, 4, 1)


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
        chunk = min(max(power_of_two(each.depth), 16), DEEPEST_CHUNK)  # for the interpreter
        chunk = chunk if card is None else chunk_for(each.depth, shape.item_bytes, mode, _tensor_cores(card))
        weight_rows = power_of_two(each.pieces) * columns
        depth, parts = round_up(each.depth, chunk), _parts(shape, card)
        products.append(ProductTiles(rows, weight_rows, depth, chunk, shape.tf32, PARTS=parts))
    return tuple(products)


def _step_time(shape: Shape, card: Card, plan: Plan) -> float:
    schedule, tiles = shape.schedule, plan.tiles
    rate = _ACCESSES_PER_TIME * plan.warps
    time = (schedule.barriers - tiles.REPEATS) * BARRIER_TIME * (1 if plan.group_size > 1 else 0.3)
    for phase in schedule.phases:
        if phase.by_rows:
            row_blocks = cdiv(min(tiles.BLOCK_B, shape.rows), tiles.PASS_ROWS)
            turns = cdiv(row_blocks, 1 if tiles.REPEATS else plan.group_size)
            wide = (x for x in phase.passes if x.width > tiles.PASS_COLUMNS)
            chunks = sum(cdiv(x.width, tiles.PASS_COLUMNS) for x in wide)
            elements = tiles.PASS_ROWS * phase.elements
            time += turns * ((1 + chunks) * _TURN_TIME + elements / rate)
            continue
        each = 0 if tiles.RESIDENT else _TURN_TIME
        each += tiles.BLOCK_B * tiles.BLOCK_H * phase.elements / phase.width / rate
        for product in phase.products:
            product_tiles = tiles.PRODUCTS[product.number]
            each += product_time(product_tiles, plan, shape.rows, shape.item_bytes, _tensor_cores(card))
        time += cdiv(cdiv(phase.width, tiles.BLOCK_H), plan.group_size) * each
    return time * cdiv(cdiv(shape.rows, tiles.BLOCK_B), plan.groups)


def _held_tiles(schedule: Schedule) -> int:
    passes = schedule.loop.passes
    return sum(span.width > 1 for span in loaded(*passes) + stored(*passes, mode="add"))


def _most_slices(schedule: Schedule, columns: int) -> int:
    return max((cdiv(phase.width, columns) for phase in schedule.phases if not phase.by_rows), default=1)


def _tensor_cores(card: Card) -> bool:
    return card.arch >= 80


def _parts(shape: Shape, card: Card | None) -> int:
    """Full float32 reaches the tensor cores as two parts in TF32."""
    return 2 if card is not None and _tensor_cores(card) and shape.item_bytes == 4 and not shape.tf32 else 1
