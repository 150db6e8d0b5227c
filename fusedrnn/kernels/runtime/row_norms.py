"""Device functions that clip a tile's rows. Norms and factors are [rows, 1]."""

import triton
import triton.language as tl

from fusedrnn.kernels.runtime.slices import columns_of
from fusedrnn.records import scan

_CLIPPED, _ZEROED = tl.constexpr(scan.CLIPPED), tl.constexpr(scan.ZEROED)
_PROCESSED = tl.constexpr(scan.PROCESSED)
_LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def add_to_norm(norm: tl.tensor, values: tl.tensor) -> tl.tensor:
    """The norm of each row of `values` together with `norm`; NaN if any of them is not finite.

    Dividing by the largest entry keeps the squares within float32.
    """
    largest = tl.maximum(tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), norm), 1e-30)
    values, norm = values * (1.0 / largest), norm * (1.0 / largest)
    return largest * tl.sqrt(tl.sum(values * values, 1, keep_dims=True) + norm * norm)


@triton.jit
def publish_norm(
    norms_ptr: tl.tensor, exists: tl.tensor, index: tl.tensor, norm: tl.tensor, TILES: tl.constexpr
) -> None:
    """Store the norms of one slice. `norms_ptr` is the start of each row's NORMS_WIDTH zeroed norms.

    This and `combined_norm` work on tiles of a slice's shape, so that Triton keeps one layout for
    norms and gradients, and passes neither through shared memory.
    """
    slices = columns_of(index // TILES.BLOCK_H, TILES.BLOCK_H, TILES)
    tl.store(norms_ptr + slices, norm, exists & (slices == index))


@triton.jit
def combined_norm(norms_ptr: tl.tensor, exists: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """A row's norm from those of its slices. Every program adds them in one order, so all agree."""
    norm = tl.zeros(norms_ptr.shape, tl.float32)
    for index in tl.range(TILES.NORMS_WIDTH // TILES.BLOCK_H, num_stages=1):
        slices = columns_of(index, TILES.BLOCK_H, TILES)
        norm = add_to_norm(norm, tl.load(norms_ptr + slices, exists, 0.0, cache_modifier=".cg"))
    return norm


@triton.jit
def clip_factor(
    norm: tl.tensor, limits: tl.tuple, boundary: tl.tensor, counts_ptr: tl.tensor, counted: tl.tensor
) -> tl.tensor:
    """The factor that decays, clips or zeroes each row. As a factor, it cannot hide a NaN or an infinity."""
    decay, threshold, zeroing_threshold = limits
    norm *= decay
    clipped, zeroed = norm >= threshold, boundary & (norm > zeroing_threshold)
    kind = tl.arange(0, 4)[None, :] + tl.zeros(norm.shape, tl.int32)
    happened = (kind == _PROCESSED) | ((kind == _CLIPPED) & clipped) | ((kind == _ZEROED) & zeroed)
    tl.atomic_add(counts_ptr + kind, 1, counted & happened, sem="relaxed")
    return tl.where(zeroed, 0.0, decay * tl.where(clipped, threshold / tl.maximum(norm, 1e-30), 1.0))


@triton.jit
def clamp(values: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Clamp to [-threshold, threshold], leaving what is not finite as it is."""
    over = (tl.abs(values) > threshold) & (tl.abs(values) <= _LARGEST)
    return tl.where(over, tl.where(values < 0, -threshold, threshold), values)
