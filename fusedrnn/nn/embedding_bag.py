"""`nn.EmbeddingBag` with a reproducible gradient that never has a row for each id."""

from torch import Tensor, nn

from fusedrnn.cpu.runtime.memory import on_huge_pages
from fusedrnn.nn.tracers import refuse_script
from fusedrnn.ops.embedding_bag import embedding_bag


class EmbeddingBag(nn.EmbeddingBag):
    """Takes `nn.EmbeddingBag`'s arguments, and sums the gradients of repeated ids in a fixed order.

    With `sparse=True` the gradient is a COO tensor that has each touched row once, sorted.
    """

    _option_names = ()
    __prepare_scriptable__ = refuse_script

    def reset_parameters(self) -> None:
        on_huge_pages(self.weight.detach())
        super().reset_parameters()

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return embedding_bag(
            input,
            self.weight,
            offsets,
            max_norm=self.max_norm,
            norm_type=self.norm_type,
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            sparse=self.sparse,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
