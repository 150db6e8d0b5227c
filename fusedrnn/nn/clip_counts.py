"""The counters of the layers that clip inside their recurrence."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedrnn import torch_compat
from fusedrnn.ops.clip import ClipCounts


class CountsClipping(nn.Module):
    """Keeps a layer's clip counts on its device.

    They are not buffers, because DDP would broadcast those, and `state_dict` would gain keys.
    """

    clip_threshold: float | None
    clip_mode: str
    _clip_counts: list[Tensor]  # one for each layer
    _replica_counts: list[list[Tensor]] | None = None  # the same, for nn.DataParallel's other devices

    def _create_counts(self, layers: int, directions: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            shape = directions, 2, 3
            self._clip_counts = [torch.zeros(shape, dtype=torch.int64, device=device) for _ in range(layers)]

    def _replicate_for_data_parallel(self) -> Any:
        """A replica lasts for one call, so it keeps its counts in a list that it shares with this module."""
        vars(self).setdefault("_replica_counts", [])
        return super()._replicate_for_data_parallel()

    def _all_counts(self) -> list[list[Tensor]]:
        return [self._clip_counts, *(self._replica_counts or ())]

    def _counts_for(self, layer: int, input: Tensor) -> Tensor:
        for counts in self._all_counts():
            if counts[layer].device == input.device:
                return counts[layer]
        if self._replica_counts is None:  # weights can change device without `_apply`, by assignment
            self._move_counts(input.device)
        else:
            with torch.inference_mode(False):
                self._replica_counts.append([torch.zeros_like(x, device=input.device) for x in counts])
        return self._counts_for(layer, input)

    def _move_counts(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._clip_counts = [
                torch.zeros_like(counts, device=device) if counts.is_meta else counts.to(device)
                for counts in self._clip_counts
            ]
            while self._replica_counts:
                torch_compat.foreach_add_(
                    self._clip_counts, [x.to(device) for x in self._replica_counts.pop()], alpha=1
                )

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if (parameter := next(self.parameters(), None)) is not None:
            self._move_counts(parameter.device)
        return self

    def _stats(
        self, suffixes: Iterable[str], reset: bool, clippers: Sequence[str] = ()
    ) -> dict[str, ClipCounts]:
        """Each clipper's counts, by its name and the suffix of its layer and direction.

        The clippers have an LSTM's names, unless others are given.
        """
        counts = torch.stack([torch.cat(each).cpu() for each in self._all_counts()]).sum(0).tolist()
        for each in itertools.chain(*self._all_counts()) if reset else ():
            each.zero_()
        if self.clip_threshold is None and getattr(self, "zeroing_threshold", None) is None:
            return {}
        clippers = clippers or (["cr"] if self.clip_mode == "joint" else ["c", "r"])
        return {
            clipper + suffix: ClipCounts(*each[index])
            for suffix, each in zip(suffixes, counts, strict=True)
            for index, clipper in enumerate(clippers)
        }
