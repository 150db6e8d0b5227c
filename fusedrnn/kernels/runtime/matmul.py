"""The large matrix products outside the time loop."""

import dataclasses
import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedrnn.kernels.runtime.device import Card, Like, current_card, on_device, uses_tf32
from fusedrnn.kernels.runtime.launch import aligned, launch
from fusedrnn.kernels.runtime.product import as_operand, dot
from fusedrnn.kernels.runtime.tiling import Constants, cdiv, round_up

_CHUNK = tl.constexpr(32)  # the depth of one dot
_LEAST_SPLIT_DEPTH = 256  # a shorter part of the depth would not repay the sum of the parts


def matmul(
    left: Tensor, right: Tensor, live_rows: Any = None, live_depth: Any = None, like: Like = "cudnn"
) -> Tensor:
    """A `records.scan.Matmul`, which also takes batches. Using its hints would wait for the GPU.

    This is cuBLAS wherever that has the right precision. But cuBLAS follows PyTorch's TF32 setting for
    matrix products, which is off by default, and an LSTM follows the one for cuDNN, which is on. Both
    settings belong to the whole process, so changing one for a moment would affect other threads.
    """
    if like == "cudnn" and left.dtype == torch.float32 and left.numel():
        with on_device(left):
            tf32 = uses_tf32(left.dtype, like)
            if tf32 != (torch.backends.cuda.matmul.fp32_precision == "tf32"):
                return own_matmul(left, right, _new_result(left, right), tf32)
    multiply: Any = torch.bmm if left.dim() == 3 else torch.mm
    if torch.is_autocast_enabled("cuda" if left.is_cuda else "cpu"):  # it leaves a call with `out` alone
        return multiply(left, right, out=_new_result(left, right))
    return multiply(left, right)


def _new_result(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[-1])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class MatmulTiles(Constants):
    """One of M and K is T * B, which varies from call to call. LEFT_WIDTH is the other."""

    LEFT_WIDTH: int
    N: int
    LEFT_TRANSPOSED: bool  # the left matrix is stored as [K, M]
    RIGHT_TRANSPOSED: bool  # the right matrix is stored as [N, K]
    LEFT_SHARED: bool  # one matrix serves every direction
    RIGHT_SHARED: bool
    TF32: bool
    BLOCK_M: int
    BLOCK_N: int


_cached_tiles = functools.cache(MatmulTiles)  # a new record would work out its hash again


@triton.jit
def _sizes(left_rows: tl.tensor, TILES: tl.constexpr) -> tl.tuple:
    """M, K, and K padded to whole chunks."""
    LEFT_WIDTH: tl.constexpr = TILES.LEFT_WIDTH
    M, K = (LEFT_WIDTH, left_rows) if TILES.LEFT_TRANSPOSED else (left_rows, LEFT_WIDTH)
    return M, K, tl.cdiv(K, _CHUNK) * _CHUNK


@triton.jit(do_not_specialize=["left_rows"])
def pack_right_kernel(buffers: tl.tuple, left_rows: tl.int32, TILES: tl.constexpr) -> None:
    """Round the right matrix, and lay it out as [N, padded K]: tensor cores read TF32 only along the depth.

    The grid is (chunks of K, blocks of 128 columns, directions).
    """
    right_ptr, packed_ptr = buffers
    _, K, padded_K = _sizes(left_rows, TILES)
    d = tl.program_id(2).to(tl.int64)
    k = (tl.program_id(0).to(tl.int64) * _CHUNK + tl.arange(0, _CHUNK))[None, :]
    n = (tl.program_id(1).to(tl.int64) * 128 + tl.arange(0, 128))[:, None]
    stored_at = n * K + k if TILES.RIGHT_TRANSPOSED else k * TILES.N + n
    values = tl.load(right_ptr + d * K * TILES.N + stored_at, (k < K) & (n < TILES.N), 0.0)
    tl.store(packed_ptr + (d * TILES.N + n) * padded_K + k, as_operand(values, TILES.TF32), n < TILES.N)


@triton.jit(do_not_specialize=["left_rows"])
def matmul_kernel(buffers: tl.tuple, left_rows: tl.int32, TILES: tl.constexpr) -> None:
    """The grid is (tiles of the result, parts of the depth, directions), and `out` is [parts, D, M, N].

    The packed matrix goes from memory straight to the tensor cores. The left one, which is the larger,
    is never copied: it passes through registers, where it is rounded.
    """
    left_ptr, packed_ptr, out_ptr = buffers
    N: tl.constexpr = TILES.N
    BLOCK_M: tl.constexpr = TILES.BLOCK_M
    BLOCK_N: tl.constexpr = TILES.BLOCK_N
    M, K, padded_K = _sizes(left_rows, TILES)
    part, d = tl.program_id(1), tl.program_id(2).to(tl.int64)
    m = (tl.program_id(0) // tl.cdiv(N, BLOCK_N) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None].to(tl.int64)
    n = (tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :].to(tl.int64)
    if not TILES.LEFT_SHARED:
        left_ptr += d * M * K
    if not TILES.RIGHT_SHARED:
        packed_ptr += d * N * padded_K

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for chunk in range(part, padded_K // _CHUNK, tl.num_programs(1)):
        k = tl.arange(0, _CHUNK).to(tl.int64) + chunk * _CHUNK
        left_at = k[None, :] * M + m if TILES.LEFT_TRANSPOSED else m * K + k[None, :]
        left = tl.load(left_ptr + left_at, (m < M) & (k[None, :] < K), 0.0)
        right = tl.load(packed_ptr + n * padded_K + k[:, None], n < N, 0.0)
        sums = dot(as_operand(left, TILES.TF32), right, sums, TILES.TF32)
    tl.store(out_ptr + ((part * tl.num_programs(2) + d) * M + m) * N + n, sums, (m < M) & (n < N))


def own_matmul(left: Tensor, right: Tensor, out: Tensor, tf32: bool) -> Tensor:
    """`torch.matmul` in float32, with or without TF32. The result has the same bits on every run."""
    if out.dim() == 2:
        return own_matmul(left[None], right[None], out[None], tf32)[0]
    (D, M, N), K, card = out.shape, left.shape[2], current_card()
    (left, left_transposed), (right, right_transposed) = _as_stored(left), _as_stored(right)
    block_m, block_n, warps, stages = _tile(N, tf32, card)
    layouts = left_transposed, right_transposed, len(left) == 1, len(right) == 1
    tiles = _cached_tiles(left.shape[2], N, *layouts, tf32, block_m, block_n)
    left_rows = (left.shape[1],)

    packed = right.new_empty(len(right), N, round_up(K, _CHUNK.value))
    grid = cdiv(K, _CHUNK.value), cdiv(N, 128), len(right)
    launch(pack_right_kernel, grid, (right, packed), left_rows, tiles, warps=8)

    # A weight's gradient has few tiles and a long depth. Splitting the depth gives every SM some work.
    programs = cdiv(M, block_m) * cdiv(N, block_n)
    parts = max(1, min((card.sm_count if card else 4) // (D * programs), K // _LEAST_SPLIT_DEPTH))
    sums = out if parts == 1 else out.new_empty(parts, D, M, N)
    launch(matmul_kernel, (programs, parts, D), (left, packed, sums), left_rows, tiles, warps, stages)
    return out if parts == 1 else torch.sum(sums, 0, out=out)


@functools.cache
def _tile(N: int, tf32: bool, card: Card | None) -> tuple[int, int, int, int]:
    """BLOCK_M, BLOCK_N, warps and stages. A wider tile reads less for each multiply-add."""
    if not tf32 or card is None:
        return 64, 64, 4, 2
    widths = (256, 128, 64) if card.arch == 90 else (128, 64)
    block_n = next((width for width in widths if round_up(N, width) <= 1.3 * N), 64)
    stage_bytes = (128 + block_n) * _CHUNK.value * 4
    return 128, block_n, 8, min(4, card.shared_bytes // stage_bytes)


def _as_stored(matrices: Tensor) -> tuple[Tensor, bool]:
    """The matrices as they lie in memory, and whether that is transposed."""
    matrices = matrices[:1] if matrices.stride(0) == 0 else matrices
    transposed = matrices.stride(1) == 1 and matrices.stride(2) != 1
    return aligned(matrices.mT if transposed else matrices), transposed
