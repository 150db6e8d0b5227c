"""The `TorchFunctionMode` under which a step's Python runs.

A call on the step's own tensors, such as `weight * mask`, is the same at all steps. It runs for real, under
autograd, and its result is one more tensor that the step closes over. Any other call is only noted, and
returns placeholders.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedrnn import torch_compat
from fusedrnn.compiler.capture import symbolic, tracing
from fusedrnn.compiler.capture.assignments import Assignments
from fusedrnn.compiler.capture.calls import Call, per_step_copy
from fusedrnn.compiler.capture.harmless import is_extension
from fusedrnn.compiler.capture.history import MAKE_ZEROS, Event, History
from fusedrnn.compiler.capture.rewrites import REWRITES
from fusedrnn.compiler.capture.side_effects import Watch
from fusedrnn.compiler.capture.signatures import (
    Signature,
    Spec,
    filled,
    has_gradients,
    mapped,
    name_of,
    signature_of,
    tensors_in,
)
from fusedrnn.compiler.errors import LIBRARY_FOLDERS, Line, TracingError, Unsupported, users_line


def _attributes(names: str) -> frozenset[Any]:
    """The functions by which a `TorchFunctionMode` sees these methods and properties of a tensor."""
    found = (getattr(Tensor, name) for name in names.split())
    return frozenset(each if callable(each) else each.__get__ for each in found)


_METADATA = _attributes(
    "shape size dim ndim ndimension numel nelement __len__ stride is_contiguous dtype is_floating_point "
    "is_complex element_size device get_device is_cuda is_cpu is_meta layout is_sparse is_nested"
) | {torch.numel, torch.is_floating_point, torch.is_complex, torch.result_type}
# These look only at the shape, dtype and device of the argument at this position.
LIKE_ARGUMENT = {
    **{getattr(torch, f"{kind}_like"): 0 for kind in "empty zeros ones full rand randn randint".split()},
    **dict.fromkeys(_attributes("new new_empty new_zeros new_ones new_full new_tensor"), 0),
    **dict.fromkeys(_attributes("to type_as expand_as view_as reshape_as"), 1),
}
_EQUALITIES = _attributes("__eq__ __ne__")
_MAY_NEED_NO_VALUES = _METADATA | _EQUALITIES
_SETS_REQUIRES_GRAD = inspect.getattr_static(Tensor, "requires_grad").__set__
_DROPOUTS = frozenset([F.dropout, torch.dropout])
# These reach into autograd or into memory, so a record of the calls would not show their effect.
_FORBIDDEN = _attributes("register_hook retain_grad requires_grad_ detach_ backward grad_fn data_ptr") | {
    *_attributes("untyped_storage as_strided apply_ map_ map2_"),
    torch.as_strided,
    torch.autograd.grad,
    torch.autograd.backward,
}


def needs_no_values(function: Any, args: Any) -> bool:
    """`x == None` is left to Python, which finds it false."""
    return function in _METADATA or (function in _EQUALITIES and args[1] is None)


@functools.lru_cache(maxsize=4096)
def _is_ordinary(function: Any) -> bool:
    """Whether `Recorder.call` has no special rule for it."""
    has_rule = function in _FORBIDDEN or function in _DROPOUTS or function in REWRITES
    return not (has_rule or is_extension(function) or function is torch.ops.fusedrnn.clip_gradient.default)


class Placeholder(Tensor):
    """A tensor of the step that has no values: the state, an input, a draw, or what comes from them."""

    # Steps often read the shape and the dtype, and the tensor's own would take a trip through the recorder.
    __slots__ = ("dtype", "number", "recorder", "shape", "spares", "spec")
    spares: list["Placeholder"]  # where it waits between records
    number: int
    spec: Spec
    recorder: "weakref.ref[Recorder]"
    __torch_function__ = torch_compat.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        recorder = next(x for x in tensors_in((args, kwargs)) if isinstance(x, cls)).recorder()
        if recorder is None:
            raise RuntimeError("this tensor has no values: a step kept it while fusedrnn traced that step")
        return recorder.below_python(op, args, sys._getframe(1))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        if recorder := self.recorder():
            recorder.refuse("it prints a tensor")
        return f"Placeholder({list(self.spec.shape)})"


def _are_numbers(indices: list[Tensor]) -> bool:
    """Whether these indices are 0-d integers, of which some differ from step to step."""
    integers = all(not x.shape and x.dtype in (torch.int32, torch.int64) for x in indices)
    return integers and Placeholder in map(type, indices)


# Making placeholders would be half the cost of a record. A step cannot keep one, so they are used again.
_spares: dict[Hashable, list[Placeholder]] = {}
_MOST_KINDS = 2000


class Recorder(TorchFunctionMode):
    def __init__(
        self,
        device: torch.device,
        autocast: bool,
        history: History | None,
        function_calls: Callable[..., list[Any]],
    ) -> None:
        """`function_calls` is that of `custom_functions`, which runs each Function's backward under this."""
        super().__init__()
        self.history, self.state_count, self.met_function = history, 0, False
        self.function_calls, self.copied_a_view = function_calls, False
        self.device, self.autocast, self.reference = device, autocast, weakref.ref(self)
        self.differentiable = torch.is_grad_enabled()
        self.is_symbolic = torch.compiler.is_compiling()
        self.signature_of = symbolic.signature_of if self.is_symbolic else signature_of
        self.specs: list[Spec] = []
        self.numbers: list[Any] = []
        self.calls: list[Any] = []
        self.failure: Unsupported | None = None  # kept here too, in case the step catches the exception
        self.line: Line = None  # of the call that is being taken
        self.placeholders: list[Placeholder] = []
        self.inside_functions: list[tuple[Tensor, Line]] = []  # results of calls inside custom Functions
        self.noted_nodes: set[int] = set()  # the `id` of each noted Function's `grad_fn`
        # Real tensors go by their `id`, which stays theirs because `read` keeps them alive.
        self.read: dict[int, Tensor] = {}  # all that the step has used or made
        self.closed_over: dict[int, int] = {}  # the numbers of those that recorded calls take
        self.owners: dict[int, int] = {}  # for those that the step made: the one whose memory they share
        self.replaced: dict[int, Placeholder] = {}  # changed in place by a recorded call
        self.outdated: set[int] = set()  # these and their views, whose memory lacks that change

    def run_python(self, function: Callable[..., Any], *arguments: Any, to: Assignments | None = None) -> Any:
        """Run the user's code under this mode, as far as its first side effect."""
        with self:
            return Watch(self.may_store, to).run(function, *arguments)

    def may_store(self, new: Tensor, old: Tensor | None) -> bool:
        """Whether `new` is the same at all steps, and `old` unused. If so, `new` may change no more."""
        if self.varies(new) or id(old) in self.read:
            return False
        owner = self.owners.get(id(new))
        self.owners = {key: other for key, other in self.owners.items() if other != owner}
        with torch_compat.without_torch_function():
            return old is None or (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)

    def varies(self, tensor: Tensor) -> bool:
        return type(tensor) is Placeholder or id(tensor) in self.outdated

    def refuse(self, reason: str) -> None:
        self.failure = self.failure or Unsupported(reason).at(users_line(sys._getframe()))
        raise self.failure

    def placeholder(self, spec: Spec, number: int | None = None) -> Placeholder:
        """A new tensor of the step or, given its `number`, a detached alias of one.

        A new one requires a gradient even under the step's own `no_grad`, since a change in place may give it
        one later. Autograd would otherwise make no node for a custom Function of it.
        """
        setting = self.device, self.differentiable, torch.is_inference_mode_enabled()
        kind = self.is_symbolic or (spec, number is None, setting)
        try:
            tensor = _spares[kind].pop()
        except (KeyError, IndexError):
            shape, strides, dtype = spec
            requires_grad = self.differentiable and number is None and has_gradients(dtype)
            tensor = torch_compat.tensor_without_data(
                Placeholder, shape, strides, dtype=dtype, device=self.device, requires_grad=requires_grad
            )
            torch_compat.forbid_data_pointer(tensor)
            tensor.spec, tensor.shape, tensor.dtype = spec, torch.Size(shape), dtype
            tensor.spares = [] if self.is_symbolic else _spares.setdefault(kind, [])
        if number is None:
            number = len(self.specs)
            self.specs.append(spec)
        tensor.number, tensor.recorder = number, self.reference
        self.placeholders.append(tensor)
        return tensor

    def release_placeholders(self) -> None:
        """Leave them for later records, unless a custom Function or an exporter may have marked them."""
        if not (self.met_function or self.is_symbolic):
            if len(_spares) > _MOST_KINDS:
                _spares.clear()
            for tensor in self.placeholders:
                if tensor.grad_fn is None:
                    tensor.spares.append(tensor)

    def spec_of(self, tensor: Tensor) -> Spec:
        if type(tensor) is Placeholder:
            return tensor.spec
        if id(tensor) in self.outdated:
            self.refuse("it fills a new tensor through a view: join the parts with torch.cat instead")
        if tensor.layout is not torch.strided or tensor.is_nested:
            self.refuse("it uses a sparse or nested tensor")
        return Spec(self.sizes(tensor.shape), self.sizes(tensor.stride()), self.dtype_of(tensor))

    def sizes(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(sizes if self.is_symbolic else map(int, sizes))

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        """Under autocast, a step is traced in float32."""
        dtype = tensor.dtype
        return torch.float32 if self.autocast and dtype in (torch.float16, torch.bfloat16) else dtype

    def number_of(self, tensor: Tensor) -> int:
        if type(tensor) is Placeholder:
            return tensor.number
        if id(tensor) in self.replaced:
            return self.replaced[id(tensor)].number
        return self.close_over(tensor, self.spec_of(tensor))

    def close_over(self, tensor: Tensor, spec: Spec) -> int:
        """The number of a real tensor."""
        key = id(tensor)
        if key not in self.closed_over:
            self.read[key], self.closed_over[key] = tensor, len(self.specs)
            self.specs.append(spec)
        return self.closed_over[key]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watcher = tracing.current()
        tracing.switch(None)
        try:
            if function in _MAY_NEED_NO_VALUES and needs_no_values(function, args):
                return function(*args, **(kwargs or {}))
            line, in_function = users_line(sys._getframe(1)), torch_compat.inside_custom_function()
            try:
                if self.inside_functions and not in_function:
                    self.note_functions()
                self.line = line
                result = self.call(function, args, kwargs or {})
            except Unsupported as failure:
                self.failure = self.failure or failure.at(line)
                raise
            self.met_function |= in_function
            if in_function and self.state_count:
                # A call such as `x.float()` may return the result of an earlier Function, which has its node.
                self.inside_functions += [(x, line) for x in tensors_in(result) if x.grad_fn is None]
            return result
        finally:
            tracing.switch(watcher)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.replaced:
            args, kwargs = mapped((args, kwargs), lambda leaf: self.replaced.get(id(leaf), leaf))
        if _is_ordinary(function):
            return self.run_or_note(function, args, kwargs)
        if function in _FORBIDDEN:
            self.refuse(f"it uses {name_of(function)}")
        if is_extension(function):
            self.refuse(f"{name_of(function)} is an extension, whose side effects cannot be seen")
        if function is torch.ops.fusedrnn.clip_gradient.default:  # as Dynamo spells a step's `clip_gradient`
            function, args = torch.ops.fusedrnn.placed_clip.default, (args[0], args[2], args[1], None, False)
        if function in _DROPOUTS:
            return self.dropout(function, args, kwargs)
        if function is Tensor.__getitem__ and _are_numbers(tensors_in(args[1])):
            return self.look_up(*args)
        if function in REWRITES and kwargs.keys() <= {"input", "dim", "index"}:
            return REWRITES[function](self, *args, **kwargs)
        return self.run_or_note(function, args, kwargs)

    def run_or_note(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        like, position = None, LIKE_ARGUMENT.get(function)
        if position is not None and position < len(args):
            like = self.like(args[position]) if type(args[position]) is Placeholder else args[position]
            args = (*args[:position], like, *args[position + 1 :])

        signature, tensors = self.signature_of(function, args, kwargs, self.spec_of)
        varies = signature.random or Placeholder in map(type, tensors)
        if not self.state_count and signature.name in MAKE_ZEROS and signature.outputs:
            shape = () if signature.reads_values else signature.outputs[0].spec.shape  # a tensor gave a size
            varies = bool(shape) and symbolic.known(shape[0] == self.specs[0].shape[0])  # it may be the state
        if self.history is None:
            return self.note(signature, tensors) if varies else self.run(signature, tensors)
        read = [x for x in tensors if x is not like or (position and x is args[0])]
        result = self.note(signature, tensors) if varies else self.run(signature, tensors)
        self.history.events.append(Event(signature, read, result, torch.is_grad_enabled(), not varies))
        return result

    def like(self, placeholder: Placeholder) -> Tensor:
        return torch.empty(placeholder.spec.shape, dtype=placeholder.spec.dtype, device=self.device)

    def dropout(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Dropout is a product with a mask, and the mask can be drawn without the state."""
        names = ("input", "p", "training", "inplace") if function is F.dropout else ("input", "p", "train")
        given = dict(zip(names, args, strict=False)) | kwargs
        input, inplace = given.pop("input"), given.pop("inplace", False)
        if not given[names[2]] or given["p"] == 0:
            return input
        mask = self.run_or_note(function, (self.run_or_note(torch.ones_like, (input,), {}),), given)
        return self.run_or_note(Tensor.mul_ if inplace else Tensor.mul, (input, mask), {})

    def look_up(self, table: Tensor, index: Any) -> Tensor:
        """`table[t]` would read a 0-d `t` into Python. An index of one element gives a copy of that view."""
        shape = torch.empty(()).expand(table.shape)[torch_compat.map_tensors(lambda _: 0, index)].shape
        index = torch_compat.map_tensors(lambda t: self.run_or_note(Tensor.view, (t, 1), {}), index)
        self.copied_a_view = True
        found = self.run_or_note(Tensor.__getitem__, (table, index), {})
        return self.run_or_note(Tensor.reshape, (found, tuple(shape)), {})

    def owner_of(self, signature: Signature, tensor: Tensor) -> int:
        """The owner of the memory that a call is about to change, which the step itself must have made."""
        if id(tensor) not in self.owners:
            self.refuse(f"{signature.name} changes a tensor that outlives the step, which is a side effect")
        return self.owners[id(tensor)]

    def run(self, signature: Signature, tensors: list[Tensor]) -> Any:
        """Run a call that is the same at all steps."""
        if (sets := signature.name == "__set__") and signature.function != _SETS_REQUIRES_GRAD:
            self.refuse("it sets an attribute of a tensor, which is a side effect")
        for index in [0] if sets else signature.mutated:
            if self.owner_of(signature, tensors[index]) in map(self.owners.get, self.closed_over):
                self.refuse(f"{signature.name} changes a tensor that the step has already used")
        self.read.update((id(tensor), tensor) for tensor in tensors)
        result = signature.run(tensors)
        for tensor, output in zip(tensors_in(result), signature.outputs, strict=False):
            self.read[id(tensor)] = tensor
            if output.aliases is None:
                self.owners[id(tensor)] = id(tensor)
            elif id(tensors[output.aliases]) in self.owners:
                self.owners[id(tensor)] = self.owners[id(tensors[output.aliases])]
        return result

    def note(self, signature: Signature, tensors: list[Tensor]) -> Any:
        """Note a call that differs from step to step, and return placeholders for its results."""
        if signature.needs_checks:
            self.check(signature, tensors)
        inputs = [
            x.number if type(x) is Placeholder else self.close_over(x, signature.inputs[k])
            for k, x in enumerate(tensors)
        ]
        if signature.gives_one_tensor:
            result = self.placeholder(signature.outputs[0].spec)
            outputs: tuple[int, ...] = (result.number,)
        else:
            results = [
                tensors[aliases] if is_argument and aliases is not None else self.placeholder(spec)
                for spec, aliases, is_argument in signature.outputs
            ]
            result, outputs = filled(signature.result, iter(results)), tuple(map(self.number_of, results))
        call = Call(signature, tuple(inputs), outputs, torch.is_grad_enabled(), self.line, len(self.numbers))
        self.calls.append(call)
        self.numbers += signature.numbers
        return result

    def check(self, signature: Signature, tensors: list[Tensor]) -> None:
        """Refuse a call that cannot be noted. A placeholder replaces each real tensor that it changes."""
        # A new reason must go into `Signature.needs_checks` too, or this is never called for it.
        if signature.name == "__set__":
            self.refuse("it sets an attribute of a tensor")
        if signature.reads_values:
            self.refuse(f"{signature.name} reads a tensor's values into Python, as a branch on data does")
        if signature.error:
            raise TracingError(signature.error)
        if signature.multiplies and torch.is_autocast_enabled(self.device.type) != self.autocast:
            self.refuse(f"it switches autocast for {signature.name}, and a scan's products share one dtype")
        if signature.mutated and self.copied_a_view:
            self.refuse(f"{signature.name} works in place after a 0-d tensor has served as an index")
        for index in signature.mutated:
            if type(target := tensors[index]) is not Placeholder:
                tensors[index] = self.replace(target, self.owner_of(signature, target))

    def replace(self, target: Tensor, owner: int) -> Placeholder:
        """From now on, a placeholder stands for this real tensor, which a noted call is about to change."""
        original = target if target.requires_grad else target.detach()
        signature, tensors = self.signature_of(per_step_copy, (original,), {}, self.spec_of)
        copy = self.replaced[id(target)] = self.note(signature, tensors)
        self.outdated.update(key for key, other in self.owners.items() if other == owner)
        if copy.requires_grad:  # the step still holds `target`, and may pass it to a custom Function
            target.requires_grad_()
        return copy

    def below_python(self, op: Any, args: Any, caller: FrameType) -> Tensor:
        """Take an op that reached a placeholder without passing through Python.

        Autograd makes two: it detaches what it saves, and it views an input that a Function returns as it is.
        The step's own `Variable(x)` makes a third, a detach that does stop the gradient.
        """
        self.line = users_line(caller)
        if op is torch.ops.aten.detach.default:
            # Without a state it may be `Variable(zeros)`, which the history must show even under `no_grad`.
            in_library = caller.f_code.co_filename.startswith(LIBRARY_FOLDERS)
            if in_library or (self.state_count and not torch.is_grad_enabled()):
                return self.placeholder(args[0].spec, args[0].number)
            with torch_compat.without_torch_function():
                return self.run_or_note(Tensor.detach, args[:1], {})
        if op is not torch.ops.aten.view.default:
            self.refuse(f"{op} is called from TorchScript or from an extension, which cannot be traced")
        with torch_compat.without_torch_function():
            result = self.run_or_note(Tensor.clone, args[:1], {})
        self.met_function = True
        if self.state_count:
            self.inside_functions.append((result, self.line))
        return result

    def note_functions(self) -> None:
        """Note each custom Function that has returned since the last call."""
        made, self.inside_functions = self.inside_functions, []
        history, self.history = self.history, None  # it is of the forward pass alone
        calls = self.function_calls(self, made)
        self.calls += calls
        self.history = history
