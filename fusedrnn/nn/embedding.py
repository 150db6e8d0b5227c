"""`nn.Embedding` with a reproducible gradient, and dropout of whole words."""

from typing import Any

from torch import Tensor, nn

from fusedrnn.cpu.runtime.memory import on_huge_pages
from fusedrnn.nn.tracers import refuse_script
from fusedrnn.ops import options
from fusedrnn.ops.embedding import embedding
from fusedrnn.ops.options import DEFAULTS


class Embedding(nn.Embedding):
    """Takes `nn.Embedding`'s arguments, and sums the gradients of repeated ids in a fixed order.

    With `sparse=True` the gradient is a COO tensor that has each touched row once, sorted.
    In training, `row_dropout` is the chance that a call reads a word as zeros wherever it
    occurs. The other words are scaled by 1 / (1 - row_dropout).
    """

    _option_names = ("row_dropout",)
    __prepare_scriptable__ = refuse_script

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *args: Any,  # the rest of `nn.Embedding`'s arguments, which are passed on to it
        row_dropout: float = DEFAULTS["row_dropout"],
        **kwargs: Any,
    ) -> None:
        options.in_use({"row_dropout": row_dropout})  # this raises for a bad value
        super().__init__(num_embeddings, embedding_dim, *args, **kwargs)
        self.row_dropout = row_dropout

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, *args: Any, row_dropout: float = DEFAULTS["row_dropout"], **kwargs: Any
    ) -> "Embedding":
        """`nn.Embedding.from_pretrained`, with `row_dropout`."""
        options.in_use({"row_dropout": row_dropout})
        module = super().from_pretrained(embeddings, *args, **kwargs)
        module.row_dropout = row_dropout
        return module

    def reset_parameters(self) -> None:
        on_huge_pages(self.weight.detach())
        super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        output = embedding(
            input,
            weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )
        if self.training and self.row_dropout:
            mask = nn.functional.dropout(weight.new_ones(weight.shape[0], 1), self.row_dropout)
            output = output * nn.functional.embedding(input, mask)
        return output

    def extra_repr(self) -> str:
        return super().extra_repr() + options.as_arguments(self)
