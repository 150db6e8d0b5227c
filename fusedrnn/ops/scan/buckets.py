"""Divides packed input whose lengths differ widely into buckets of similar lengths.

Our kernels take padded input. With a call for each bucket, time and memory follow the tokens, and not the
longest row times the batch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fusedrnn import torch_compat
from fusedrnn.ops.scan.layout import Layout, States

# What one more bucket costs, counted in the padded tokens that would take as long. On a GPU a step of many
# rows takes no longer than a step of one.
_CALL_TOKENS = 256
_STEP_TOKENS = {"cpu": 8, "gpu": 64}


class Bucket(NamedTuple):
    rows: slice  # in the order that packing gave them
    steps: int

    def layout(self, whole: Layout) -> tuple[Layout, Tensor]:
        """The bucket as packed input of its own, and where its tokens lie in the whole."""
        assert whole.packed is not None
        all_sizes, count = whole.packed.batch_sizes[: self.steps], self.rows.stop - self.rows.start
        sizes = (all_sizes - self.rows.start).clamp(max=count)
        shifts = (all_sizes.cumsum(0) - all_sizes + self.rows.start) - (sizes.cumsum(0) - sizes)
        places = shifts.repeat_interleave(sizes)
        places = (places + torch.arange(len(places), device="cpu")).to(whole.data.device, non_blocking=True)
        data = whole.data.index_select(0, places)
        return Layout(data, self.steps, count, packed=PackedSequence(data, sizes)), places


def buckets_of(layout: Layout) -> list[Bucket]:
    """Empty where the input is better left whole."""
    if layout.packed is None or torch.compiler.is_compiling() or not torch_compat.runs_eagerly():
        return []
    if layout.steps * layout.rows - len(layout.data) <= _CALL_TOKENS:
        return []
    step_tokens = _STEP_TOKENS["cpu" if layout.data.is_cpu else "gpu"]
    rising_sizes, rows = layout.packed.batch_sizes.flip(0), torch.arange(layout.rows, device="cpu")
    lengths = (layout.steps - torch.searchsorted(rising_sizes, rows, right=True)).tolist()

    def divide(start: int, stop: int) -> list[Bucket]:
        def gain(cut: int) -> int:
            saved = (stop - cut) * (lengths[start] - lengths[cut])
            return int(saved - _CALL_TOKENS - step_tokens * lengths[cut])

        cut = max(range(start, stop), key=gain)
        if gain(cut) <= 0:
            return [Bucket(slice(start, stop), lengths[start])]
        return divide(start, cut) + divide(cut, stop)

    found = divide(0, layout.rows)
    return found if len(found) > 1 else []


def run_buckets(
    run: Callable[[Layout, States | None], tuple[Sequence[Tensor], Sequence[Tensor]]],
    buckets: list[Bucket],
    layout: Layout,
    hx: States | None,
    batch_axis: int,
) -> tuple[list[Tensor], States]:
    """Join what `run(layout, hx)` gives for each bucket: the packed data of its outputs, and its states."""
    outputs, finals = list[Tensor](), []
    for bucket in buckets:
        part, places = bucket.layout(layout)
        initial = (
            None if hx is None else tuple(x.narrow(batch_axis, bucket.rows.start, part.rows) for x in hx)
        )
        results, states = run(part, initial)
        outputs = outputs or [x.new_empty(len(layout.data), *x.shape[1:]) for x in results]
        for output, result in zip(outputs, results, strict=True):
            output.index_copy_(0, places, result)
        finals.append(states)
    return outputs, tuple(torch.cat(parts, batch_axis) for parts in zip(*finals, strict=True))
