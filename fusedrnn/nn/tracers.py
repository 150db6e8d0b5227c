"""What our modules do under the two tools that read a model's Python: `torch.fx` and TorchScript."""

from typing import Any, NoReturn

from torch import nn
from torch.fx import Proxy


def fx_call(module: nn.Module, method: str, input: Proxy, *rest: Any) -> Any:
    """Record a call of the module's method as one node, as `torch.fx` records a call of a stock module.

    A `call_module` node would repeat the hooks and a subclass's `forward`, which the tracer has recorded.
    """
    return input.tracer.create_proxy("call_method", method, (module, input, *rest), {})


def refuse_script(module: nn.Module) -> NoReturn:
    """A `__prepare_scriptable__`, in place of TorchScript's error about some line deep in our code."""
    raise RuntimeError(
        f"torch.jit.script cannot compile fusedrnn's {type(module).__name__}: use torch.export or "
        "torch.jit.trace, or go back to stock modules with fusedrnn.revert"
    )
