"""`ClipGradient`, the module for `clip_gradient`."""

from torch import Tensor, nn

from fusedrnn.ops.clip import check_clip_arguments, clip_gradient
from fusedrnn.ops.limits import GradScale


class ClipGradient(nn.Module):
    """The identity, whose gradient is clipped: each row by its "norm", or each element by "value"."""

    copy = True  # for a module that was pickled without this option

    def __init__(
        self, threshold: float | None, mode: str = "norm", *, grad_scale: GradScale = None, copy: bool = True
    ) -> None:
        super().__init__()
        check_clip_arguments(threshold, mode, grad_scale)
        self.threshold, self.mode, self.grad_scale, self.copy = threshold, mode, grad_scale, copy

    def forward(self, input: Tensor) -> Tensor:
        return clip_gradient(input, self.threshold, self.mode, grad_scale=self.grad_scale, copy=self.copy)

    def extra_repr(self) -> str:
        return f"{self.threshold}, mode={self.mode!r}" + ("" if self.copy else ", copy=False")
