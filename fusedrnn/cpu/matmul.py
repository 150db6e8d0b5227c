"""The large matrix products outside the time loop."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedrnn.cpu.memory import floats
from fusedrnn.cpu.product import (
    AHEAD,
    DEPTH,
    PANEL,
    ROWS,
    Matrix,
    multiply_half_tile,
    multiply_packed_half_tile,
    multiply_packed_tile,
    multiply_tile,
    pack_panel,
    stack_floats,
)
from fusedrnn.cpu.team import Floats, Kernel, Team, at, device_function
from fusedrnn.cpu.vectors import LANES, load, prefetch, store

_WIDTH = 256  # columns of the right matrix that stay packed in the second-level cache
_HEIGHT = 16 * ROWS  # rows of a transposed left matrix that are packed together
_STRIP = DEPTH * ROWS + 16  # one tile's packed rows, with room for the last vector's overhang
_SCRATCH = DEPTH * _WIDTH + _HEIGHT // ROWS * _STRIP
_EDGE = ROWS * PANEL
_WORK_PER_THREAD = 200_000  # multiply-adds that repay waking one


@device_function
def _pack_left(source: Floats, stride: int, rows: int, depth: int, target: Floats) -> None:
    for k in range(depth):
        for row in range(0, rows + 16, 16):  # once for each cache line
            prefetch(source, (k + AHEAD) * stride + row)
        for tile in range((rows + ROWS - 1) // ROWS):
            for r in range(0, ROWS, LANES):
                row = tile * ROWS + r
                store(target, tile * _STRIP + k * ROWS + r, LANES, load(source, k * stride + row, rows - row))


@device_function
def _multiply_rows(
    left: Floats,
    stride: int,
    packed: bool,
    rows: int,
    panels: Floats,
    depth: int,
    columns: int,
    out: Floats,
    out_stride: int,
    add: bool,
) -> None:
    """One tile's rows, times every packed panel."""
    edge = stack_floats(_EDGE)
    for column in range(0, columns, PANEL):
        whole = columns - column >= PANEL and (rows == ROWS or not packed)
        target, target_stride = (at(out, column), out_stride) if whole else (edge, PANEL)
        panel = at(panels, column * depth)
        half = columns - column <= PANEL // 2
        if half and packed:
            multiply_packed_half_tile(ROWS, left, 0, panel, depth, edge, PANEL, False)
        elif half and rows == ROWS:
            multiply_half_tile(ROWS, left, stride, panel, depth, edge, PANEL, False)
        elif packed:
            multiply_packed_tile(ROWS, left, 0, panel, depth, target, target_stride, add and whole)
        else:
            multiply_tile(rows, left, stride, panel, depth, target, target_stride, add and whole)
        for r in range(0 if whole else rows):
            for c in range(column, min(columns, column + PANEL), LANES):
                value = load(edge, r * PANEL + c - column, LANES)
                if add:
                    value += load(out, r * out_stride + c, columns - c)
                store(out, r * out_stride + c, columns - c, value)


@Kernel
def _matmul(
    team: Team,
    left: Floats,
    row_stride: int,
    depth_stride: int,
    height: int,
    right: Matrix,
    out: Floats,
    scratch: Floats,
) -> None:
    """Each member owns one block of `out`, as near square as the team divides, and packs its own operands."""
    across = 1
    for count in range(2, team.size + 1):
        cost = height * count + right.width * (team.size // count)
        if team.size % count == 0 and cost < height * across + right.width * (team.size // across):
            across = count
    down, (i, j) = team.size // across, divmod(team.member, across)
    tiles, panel_count = (height + ROWS - 1) // ROWS, (right.width + PANEL - 1) // PANEL
    top, bottom = tiles * i // down * ROWS, min(height, tiles * (i + 1) // down * ROWS)
    first, last = panel_count * j // across, panel_count * (j + 1) // across
    panels = at(scratch, team.member * _SCRATCH)
    strips = at(panels, DEPTH * _WIDTH)
    transposed = depth_stride != 1

    blocks = (last - first + _WIDTH // PANEL - 1) // (_WIDTH // PANEL)
    for block in range(blocks):
        start, stop = first + (last - first) * block // blocks, first + (last - first) * (block + 1) // blocks
        columns = min(right.width, stop * PANEL) - start * PANEL
        most = DEPTH if transposed else DEPTH * min(4, _WIDTH // PANEL // (stop - start))
        slabs = (right.depth + most - 1) // most
        for slab in range(slabs):
            k = right.depth * slab // slabs
            depth = right.depth * (slab + 1) // slabs - k
            for panel in range(start, stop):
                pack_panel(right, panel, k, depth, at(panels, (panel - start) * PANEL * depth))
            for row in range(top, bottom, ROWS):
                source = at(left, row * row_stride + k * depth_stride)
                if transposed:
                    if (row - top) % _HEIGHT == 0:
                        _pack_left(source, depth_stride, min(_HEIGHT, bottom - row), depth, strips)
                    source = at(strips, (row - top) % _HEIGHT // ROWS * _STRIP)
                rows, target = min(ROWS, bottom - row), at(out, row * right.width + start * PANEL)
                _multiply_rows(
                    source, row_stride, transposed, rows, panels, depth, columns, target, right.width, k > 0
                )


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """[D, M, K] @ [D, K, N], in float32."""
    (D, M, K), N = left.shape, right.shape[2]
    out = floats(D, M, N)
    if 0 in (M, K, N):
        return out.zero_()
    left, right = (x if 1 in x.stride()[1:] else x.contiguous() for x in (left, right))
    threads = max(1, min(max(M, 8) * K * N // _WORK_PER_THREAD, torch.get_num_threads()))
    scratch = floats(threads, _SCRATCH)
    for d in range(D):
        matrix = Matrix(right[d], K, N, 1, *right.stride()[1:])
        _matmul(left[d], *left.stride()[1:], M, matrix, out[d], scratch, threads=threads)
    return out
