"""The transducer loss as a module."""

from torch import Tensor, nn

from fusedrnn.ops.rnnt import check_reduction, rnnt_loss


class RNNTLoss(nn.Module):
    """A drop-in for `torchaudio.transforms.RNNTLoss`. See `fusedrnn.functional.rnnt_loss`."""

    def __init__(
        self, blank: int = -1, clamp: float = -1.0, reduction: str = "mean", fused_log_softmax: bool = True
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.blank = blank
        self.clamp = clamp
        self.reduction = reduction
        self.fused_log_softmax = fused_log_softmax

    def forward(
        self, logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor
    ) -> Tensor:
        """logits [B, T, U+1, V], targets [B, U] and two lengths [B], to the reduced loss."""
        options = self.blank, self.clamp, self.reduction, self.fused_log_softmax
        return rnnt_loss(logits, targets, logit_lengths, target_lengths, *options)

    def extra_repr(self) -> str:
        return (
            f"blank={self.blank}, clamp={self.clamp}, reduction={self.reduction!r}, "
            f"fused_log_softmax={self.fused_log_softmax}"
        )
