"""How to shape a product in the time loop, and about how long it takes."""

import dataclasses

from fusedrnn.kernels.runtime.tiling import (
    OPERAND_LEFT,
    RESIDENT,
    SPLIT_DEPTH,
    WEIGHTS_LEFT,
    Plan,
    ProductTiles,
    cdiv,
    round_up,
)

# A model of one program on an H100, in microseconds. It is calculated, not fitted.
BARRIER_TIME = 1.8
_ROUND_TRIP_TIME = 0.15
_BYTES_PER_TIME = 60e3
_TENSOR_PRODUCTS_PER_TIME = 3.7e6
_PLAIN_PRODUCTS_PER_TIME = 1.1e5

_LOOKAHEAD_REGISTERS = 64  # of each thread's, for the chunks of the operand that are on their way
SPARE_SHARED_BYTES = 24 * 1024  # for the compiler's layout changes and reductions
MOST_GROUPS = 65535  # CUDA's limit on the grid's second axis
DEEPEST_CHUNK = 128


def chunk_for(depth: int, item_bytes: int, mode: str, tensor_cores: bool) -> int:
    """The deepest dot that suits the launch mode, and does not pad the depth by more than a seventh."""
    row_bytes = 256 if mode == RESIDENT else 128
    for chunk in (DEEPEST_CHUNK, 64, 32) if tensor_cores else ():
        if chunk * item_bytes <= row_bytes and round_up(depth, chunk) - depth <= max(depth // 7, 15):
            return chunk
    return 16


def for_residence(product: ProductTiles, warps: int, item_bytes: int, free_bytes: int) -> ProductTiles | None:
    """The product with its weights in shared memory, or None if that suits it badly.

    `free_bytes` is the shared memory that the weights leave for the operand.
    """
    if free_bytes < 0:
        return None
    splits = 1
    if product.WEIGHT_ROWS >= 16 * warps:
        form = WEIGHTS_LEFT
    elif product.BLOCK_B == 16 * warps and product.CHUNK * item_bytes >= 64:
        # This form's operand needs no shared memory. Four chunks in flight cover the L2 cache's latency.
        chunk = 64 // item_bytes
        lookahead = min(4, product.DEPTH // chunk)
        return dataclasses.replace(
            product, RESIDENT=True, FORM=OPERAND_LEFT, CHUNK=chunk, LOOKAHEAD=lookahead
        )
    elif product.WEIGHT_ROWS < 64:
        splits = min(warps, product.CHUNK // 16)
        form = SPLIT_DEPTH if splits > 1 else WEIGHTS_LEFT
    else:
        return None  # the second group of four warps would repeat the work of the first

    chunk_bytes, chunks = product.BLOCK_B * product.CHUNK * item_bytes, product.DEPTH // product.CHUNK
    chunk_bytes *= product.PARTS
    register_bytes = _LOOKAHEAD_REGISTERS * 4 * 32 * warps
    lookahead = min(chunks, min(register_bytes, free_bytes) // chunk_bytes)
    if lookahead < 1:
        return None
    return dataclasses.replace(product, RESIDENT=True, FORM=form, DEPTH_SPLITS=splits, LOOKAHEAD=lookahead)


def product_time(product: ProductTiles, plan: Plan, rows: int, item_bytes: int, tensor_cores: bool) -> float:
    """The time for one slice, in a call of `rows` batch rows."""
    chunks, fetched_rows = product.DEPTH // product.CHUNK, min(product.BLOCK_B, rows)
    work = product.WEIGHT_ROWS * product.BLOCK_B * product.DEPTH * (3 if product.PARTS == 2 else 1)
    if not product.RESIDENT:
        fetched_rows += product.WEIGHT_ROWS
        round_trips = 1 + chunks / plan.stages
    else:
        round_trips = 1 if product.FORM == OPERAND_LEFT else cdiv(chunks, product.LOOKAHEAD)
        left_rows = product.BLOCK_B if product.FORM == OPERAND_LEFT else product.WEIGHT_ROWS
        busy_warps = product.DEPTH_SPLITS if product.FORM == SPLIT_DEPTH else left_rows // 16
        work *= max(1, plan.warps // busy_warps)
    rate = _TENSOR_PRODUCTS_PER_TIME if tensor_cores else _PLAIN_PRODUCTS_PER_TIME
    fetching = fetched_rows * product.DEPTH * item_bytes / _BYTES_PER_TIME
    return fetching + round_trips * _ROUND_TRIP_TIME + work / rate
