"""Tells an op that `torch.onnx.export` is tracing it. ONNX has none of our ops, so each changes its form."""

import torch

from fusedrnn import torch_compat


class ExportError(RuntimeError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"fusedrnn cannot export this call to ONNX: {cause}")


def is_running() -> bool:
    """The first two tests spare every other call the import of `torch.onnx`."""
    return (torch.compiler.is_compiling() or torch.jit.is_tracing()) and _in_exporter()


def _in_exporter() -> bool:
    return torch.onnx.is_in_onnx_export()


# After a failure the exporter tries again under Dynamo, which reads `is_in_onnx_export()` as False. That
# attempt would capture our ops, and its error at them would hide the first one.
torch_compat.constant_under_dynamo(_in_exporter)


def refuse_torchscript(what: str) -> None:
    if torch.jit.is_tracing():
        raise ExportError(f"the TorchScript exporter cannot express {what}. Pass dynamo=True")


def refuse_max_norm(max_norm: float | None) -> None:
    if max_norm is not None:
        raise ExportError("max_norm changes the table at every call, and ONNX's weights are constant")
