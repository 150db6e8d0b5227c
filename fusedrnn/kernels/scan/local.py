"""The device functions of the local mode, in which a program holds all the weights and some whole rows."""

import triton
import triton.language as tl

from fusedrnn.kernels.runtime.product import dot_of_parts, parts_of
from fusedrnn.kernels.scan import tiles

_ONE_ROW = tl.constexpr(tiles.ONE_ROW)


@triton.jit
def weight_block(
    block_ptr: tl.tensor,  # the block's first element, in a matrix [its columns, PRODUCT.DEPTH]
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_DEPTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> tl.tuple:
    """The parts of a block [PADDED_WIDTH, PADDED_DEPTH], padded with zeros."""
    columns, depths = tl.arange(0, PADDED_WIDTH)[:, None], tl.arange(0, PADDED_DEPTH)[None, :]
    block = tl.load(block_ptr + columns * PRODUCT.DEPTH + depths, (columns < WIDTH) & (depths < DEPTH), 0.0)
    return parts_of(block, PRODUCT)


@triton.jit
def product_of_blocks(operands: tl.tuple, blocks: tl.tuple, PRODUCT: tl.constexpr) -> tl.tensor:
    """The sum of each piece of an operand times its `weight_block`, as float32 [rows, padded width]."""
    if PRODUCT.FORM == _ONE_ROW:
        terms = blocks[0][0].to(tl.float32) * operands[0].to(tl.float32)
        for index in tl.static_range(1, len(blocks)):
            terms = tl.fma(blocks[index][0].to(tl.float32), operands[index].to(tl.float32), terms)
        sums = tl.sum(terms, 1)[None, :]
    else:
        sums = tl.zeros((blocks[0][0].shape[0], operands[0].shape[0]), tl.float32)
        for index in tl.static_range(len(blocks)):
            sums = dot_of_parts(blocks[index], parts_of(tl.trans(operands[index]), PRODUCT), sums, PRODUCT)
        sums = tl.trans(sums)
    return sums


@triton.jit
def placed(tile: tl.tensor, places: tl.tensor, WIDTH: tl.constexpr, elsewhere: tl.tensor) -> tl.tensor:
    """Column j is the tile's column `places[j]` if that is one of its first WIDTH, and else `elsewhere`."""
    inside = (places >= 0) & (places < WIDTH)
    if WIDTH > 1:  # the tile is flattened, because Triton fails to compile some gathers with two axes
        ROWS: tl.constexpr = tile.shape[0]
        indices = tl.arange(0, ROWS)[:, None] * tile.shape[1] + tl.where(inside, places, 0)
        tile = tl.reshape(tl.gather(tl.ravel(tile), tl.ravel(indices), 0), indices.shape)
    return tl.where(inside, tile.to(tl.float32), elsewhere)
