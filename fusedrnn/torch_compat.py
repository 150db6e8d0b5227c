"""Every private name of PyTorch that fusedrnn uses.

PyTorch may drop any of them, and none may break `import fusedrnn`. A name that only buys speed has a
fallback. Any other raises when it is called, with a message that names it.

Three private methods cannot live here, because modules override them: `_apply`, `_load_from_state_dict`
and `_replicate_for_data_parallel`. If PyTorch drops them, the overrides are simply never called.
"""

import contextlib
import functools
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(path: str, fallback: Callable[..., Any] | None = None) -> Any:
    """The object at `path`, written "module:attribute", or else the fallback."""

    def missing(*_args: Any, **_kwargs: Any) -> Any:
        name = path.replace(":", ".")
        raise RuntimeError(f"fusedrnn needs {name}, which torch {torch.__version__} lacks: upgrade fusedrnn")

    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return fallback or missing


def _add_each(tensors: Iterable[Tensor], others: Iterable[Tensor], alpha: float) -> None:
    for tensor, other in zip(tensors, others, strict=True):
        tensor.add_(other, alpha=alpha)


# These have a fallback.

below_autograd = _find("torch:_C._AutoDispatchBelowADInplaceOrView", contextlib.nullcontext)
backward_retains_graph = _find("torch:_C._autograd._get_current_graph_task_keep_graph", lambda: True)
# PyTorch plans to remove this function together with the tensors that it detects.
is_legacy_batched = _find("torch:_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
# Without this one, autograd's zeros that have no memory are told by their address.
is_zero_tensor = _find("torch:Tensor._is_zerotensor", lambda tensor: not tensor.untyped_storage().data_ptr())
_mode_stack = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
# The public decorator imports Dynamo at once, which takes a second.
disable_dynamo = _find("torch:_disable_dynamo", torch.compiler.disable)
# Dynamo's hook on Python's frames, or None. Without this name, any call may be one that Dynamo watches.
dynamo_hook = _find(
    "torch:_C._dynamo.eval_frame.get_eval_frame_callback", lambda: sys.modules.get("torch._dynamo")
)
is_tracing = _find("torch:_C._is_tracing", torch.jit.is_tracing)
# Without either of these two, calls take the longer path through the registered ops.
dispatch_modes = _find("torch:_C._len_torch_dispatch_stack", lambda: 1)
saved_tensor_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks", lambda ignore_tracing: True)
foreach_add_ = _find("torch:_foreach_add_", _add_each)
# Without these two, cuDNN packs the weights at every call.
flatten_replaced_weights = _find("torch.nn:RNNBase._update_flat_weights", lambda module: None)
_flatten_cudnn_weights = _find("torch:_cudnn_rnn_flatten_weight", lambda *_: None)

# The `__module__` of PyTorch's functions. A step that calls one from a module of another name runs as a loop.
MODULE_OF_OPS = "torch._ops."
MODULES_IN_C = "torch._C torch._C._nn torch._C._linalg torch._C._special torch._C._fft torch._C._functorch"
# These add a guard, and run a custom Function that Dynamo has traced. Their logs are not the step's doing.
MODULES_OF_COMPILER = "torch.fx.experimental.symbolic_shapes", "torch._functorch.autograd_function"

# These have none.

transforms_active = _find("torch:_C._are_functorch_transforms_active")
any_autocast_enabled = _find("torch:_C._is_any_autocast_enabled")
assert_async = _find("torch:_assert_async")
assume = _find("torch:_check")
find_tensors = _find("torch.nn.parallel.distributed:_find_tensors")
using_parameters = _find("torch.nn.utils.stateless:_reparametrize_module")
after_backward = _find("torch.autograd:Variable._execution_engine.queue_callback")
sparse_indices = _find("torch:Tensor._indices")  # the public accessors refuse an uncoalesced tensor
sparse_values = _find("torch:Tensor._values")
tensor_without_data = _find("torch:Tensor._make_wrapper_subclass")
forbid_data_pointer = _find("torch:_C._set_throw_on_mutable_data_ptr")
without_torch_function = _find("torch:_C.DisableTorchFunction")
without_autocast = _find("torch:_C._DisableAutocast")
no_torch_function = _find("torch:_C._disabled_torch_function_impl")
_tree_map_only = _find("torch.utils._pytree:tree_map_only")
map_nest = _find("torch.utils._pytree:tree_map")
_forward_grad_enabled = _find("torch:_C._is_fwd_grad_enabled")


class DispatchMode(_find("torch.utils._python_dispatch:TorchDispatchMode", object)):  # type: ignore[misc]
    """`TorchDispatchMode`, without the seconds that importing Dynamo takes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def inside_custom_function() -> bool:
    """Whether an `autograd.Function`'s `forward` is running. Unlike `no_grad`, it stops forward mode too."""
    return not (torch.is_grad_enabled() or _forward_grad_enabled() or torch.is_inference_mode_enabled())


@contextlib.contextmanager
def unrecorded_no_grad() -> Iterator[None]:
    """`torch.no_grad`, unseen by `torch.export`, which cannot load a program that has an empty such block."""
    with without_torch_function():
        mode = torch.set_grad_enabled(False)
    try:
        yield
    finally:
        with without_torch_function():
            mode.__exit__(None, None, None)


def example_value(value: Any) -> Any:
    """What a symbolic number is in the call that is being compiled. Anything else is returned as it is."""
    if not isinstance(value, torch.SymInt | torch.SymFloat):
        return value
    return int(value) if value.node.hint is None else value.node.hint


def outside_program() -> Any:
    """A context in which work on fake tensors leaves no node in the program that is being traced."""
    return _find("torch.fx.experimental.proxy_tensor:disable_proxy_modes_tracing")()


def exported_modules() -> dict[str, Any]:
    """The stack of modules that `torch.export` is inside. An exception leaves its own on that stack."""
    mode = _find("torch.fx.experimental.proxy_tensor:get_proxy_mode")()
    return getattr(getattr(mode, "tracer", None), "module_stack", {})


def outputs_of(node: Any) -> list[Any]:
    """The `shape` and `dtype` of each result of the forward call that made this `grad_fn`."""
    return list(node._input_metadata)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen op changes in place."""
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    written = (x.name for x in op._schema.arguments if x.alias_info is not None and x.alias_info.is_write)
    return [given[name] for name in written if name in given]


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """The same tuples, lists and dicts, with `function(tensor)` in place of each tensor."""
    return _tree_map_only(Tensor, function, nest)


def version_of(tensor: Tensor) -> int:
    """A number that grows with each write to the tensor. An inference tensor keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def scan_operator() -> Callable[..., Any]:
    """Takes `body`, and lists of the states, the sequences, and the other tensors that `body` is given."""
    return _find("torch._higher_order_ops.scan:scan_op")


def own_member(module: nn.Module, name: str, default: Any) -> Any:
    """The module's parameter, buffer or submodule of this name."""
    return module._parameters.get(name, module._buffers.get(name, module._modules.get(name, default)))


def buffers_of(owner: Any) -> Any:
    """The dict in which a module keeps its buffers. Any other object is returned as it is."""
    return owner._buffers if isinstance(owner, nn.Module) else owner


def is_held_in_cpp(tensor: Tensor) -> bool:
    """Whether C++ code, such as autograd's, holds the tensor. That adds one reference to it in Python."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def has_forward_hooks(module: nn.Module) -> tuple[bool, bool]:
    """Whether any hook runs before the module's `forward`, and whether any runs after it."""
    before = module._forward_pre_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(before), bool(module._forward_hooks or nn.modules.module._global_forward_hooks)


def bare_call(module: nn.Module) -> Callable[..., Any]:
    """The module's `forward` if calling the module would do nothing else, and otherwise the module."""
    every = nn.modules.module
    if module._forward_hooks or module._forward_pre_hooks:
        return module
    if module._backward_hooks or module._backward_pre_hooks:
        return module
    if every._global_forward_hooks or every._global_forward_pre_hooks:
        return module
    if every._global_backward_hooks or every._global_backward_pre_hooks:
        return module
    is_usual = type(module).__call__ is nn.Module.__call__ and module._compiled_call_impl is None
    return module.forward if is_usual else module


def submodules(module: nn.Module) -> dict[str, Any]:
    """These by their names. Getting one as an attribute raises and catches an exception."""
    return module._modules


def under_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return transforms_active() or forward_ad._current_level >= 0


def runs_eagerly() -> bool:
    """Whether no transform, dispatch mode or `torch.jit.trace` stands between a call and its result."""
    return not (under_transform() or dispatch_modes() or torch.jit.is_tracing())


def counting_flops() -> bool:
    """Whether a `FlopCounterMode` is active. Importing its module to compare classes would load Triton."""
    if torch.compiler.is_compiling() or not dispatch_modes():
        return False
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in _mode_stack())


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a `DTensor`. Its module is slow to import, and there can be none until it has been."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def zero_optimizer_in_stack() -> Any:
    """The `ZeroRedundancyOptimizer` whose code has led to this call, or None. Nothing else tells of one."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frames = traceback.walk_stack(sys._getframe()) if module else ()
    return next((frame.f_locals["self"] for frame, _ in frames if frame.f_globals is vars(module)), None)


def extension_path() -> str:
    """PyTorch's extension module, through which its OpenMP runtime can be loaded."""
    return str(torch._C.__file__)


def constant_under_dynamo(function: Callable[..., Any]) -> None:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def dynamo_is_tracing_rnns() -> bool:
    """Whether Dynamo is tracing this code, and is set not to break its graph at `nn.GRU` and `nn.RNN`."""
    return torch.compiler.is_dynamo_compiling() and getattr(torch._dynamo.config, "allow_rnn", True)


def outside_dynamo(function: Function) -> Function:
    """`torch.compile` breaks its graph at the function. In an eager call, that costs nothing."""
    disabled = disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        may_be_compiling = torch.compiler.is_compiling() or dynamo_hook() is not None
        return (disabled if may_be_compiling else function)(*args, **kwargs)

    return call  # type: ignore[return-value]


def needs_full_graph() -> bool:
    """Whether Dynamo is tracing for `torch.compile`, and a break in its graph would be an error."""
    translator = _dynamo_translator()
    return not translator.export and (translator.one_graph or torch._dynamo.utils._get_error_on_graph_break())


constant_under_dynamo(needs_full_graph)


def _dynamo_translator() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()


def unseen_by_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo makes one node of the call. The compiler's later stages run it on fake tensors."""
    return torch._dynamo.nonstrict_trace(function)


def dynamo_is_asking() -> bool:
    """Whether it is Dynamo that runs such a function, to learn the shapes of its results."""
    return torch._dynamo.utils.get_current_node() is not None


def call_as_subgraph(wrapper: Callable[..., Any], function: Callable[[], Any]) -> Any:
    """Dynamo traces `function` into a graph, and the program calls `wrapper(graph)` with what that reads."""
    return torch.ops.higher_order.dynamo_bypassing_wrapper(wrapper, function)


def last_subgraph() -> tuple[list[Tensor], Any, list[Any]]:
    """Of the latest `call_as_subgraph`: its fake results, its graph, and its fake arguments."""
    output, op = _dynamo_translator().output, torch.ops.higher_order.dynamo_bypassing_wrapper
    node = output.graph.find_nodes(op="call_function", target=op)[-1]
    body = output.nn_modules[node.args[1].target]
    # Dynamo reads a float that has changed in the graph that uses it first, and fails if another uses it too.
    outer = dict(zip(body.graph.find_nodes(op="placeholder"), node.args[2:], strict=True))
    for variable in output.variable_tracker_cache.values():
        inner = getattr(vars(variable.unwrap()).get("proxy"), "node", None)
        if inner is not None and inner.graph is body.graph and inner.target == "item":
            tensor = torch.fx.Proxy(outer[inner.args[0]], output.current_tracer)
            variable.unwrap().proxy = again = output.create_proxy("call_method", "item", (tensor,), {})
            again.node.meta["example_value"] = inner.meta["example_value"]
    results, given = ([x.meta["example_value"] for x in nodes] for nodes in (node.users, node.args[2:]))
    return results, body, given


@contextlib.contextmanager
def marked_if_compiling() -> Iterator[None]:
    """In torch 2.11, `is_compiling()` is false in code that `torch.compile` runs on fake tensors."""
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = before or torch._guards.TracingContext.try_get() is not None
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def rnn_weights(module: nn.RNNBase) -> list[Tensor]:
    """A stock RNN's parameters, in the order that PyTorch's op takes them."""
    return [getattr(module, name) for name in module._flat_weights_names]


def flatten_for_cudnn_(weights: list[Tensor], mode: str, gates: int, layers: int, directions: int) -> None:
    """Copy a stock RNN's weights into one buffer of cuDNN's layout, and point the tensors at it."""
    weight_ih, weight_hh, *_ = weights
    each = len(weights) // (layers * directions)  # two weights, perhaps two biases, and perhaps weight_hr
    hidden_size, proj_size = len(weight_hh) // gates, weight_hh.shape[1] if each % 2 else 0
    code = torch.backends.cudnn.rnn.get_cudnn_mode(mode)
    sizes = weight_ih.shape[1], code, hidden_size, proj_size, layers
    with torch.cuda.device_of(weight_ih):
        _flatten_cudnn_weights(weights, each, *sizes, False, directions == 2)


def forward_pre_hooks(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_pre_hooks.values()


def ddp_ignored_names(module: nn.Module) -> list[str]:
    """The names of the parameters and buffers that `DistributedDataParallel` will leave alone."""
    return getattr(module, "_ddp_params_and_buffers_to_ignore", [])


def set_ddp_ignored_names(module: nn.Module, names: list[str]) -> None:
    module._ddp_params_and_buffers_to_ignore = names  # type: ignore[assignment]


def is_out_of_memory(error: Exception) -> bool:
    """Whether an allocation failed.

    Only CUDA's caching allocator raises `torch.OutOfMemoryError`. The CPU and MPS allocators and a GPU's
    driver raise a bare RuntimeError, which only its wording tells from any other.
    """
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return any(wording in str(error) for wording in ("can't allocate memory", "out of memory"))
