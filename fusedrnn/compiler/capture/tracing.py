"""Shows a watcher each function and instruction that this thread is about to run, and stops where it says.

Up to Python 3.11 that takes `sys.settrace`. Later versions have `sys.monitoring`, which is faster there.
"""

import functools
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol

from fusedrnn.compiler.capture import frames


class Watcher(Protocol):
    def watches(self, frame: FrameType) -> bool:
        """Whether to see the instructions of this frame, which is starting or resuming."""

    def allows(self, frame: FrameType, instruction: frames.Instruction, first_slot: int) -> bool: ...

    def allows_return(self, frame: FrameType, result: Any) -> bool: ...


class Stop(BaseException):
    """Raised in place of what is not allowed. It is no `Exception`, so that little code will catch it."""


never_watched: dict[int, CodeType] = {}  # by its `id`, code about which a watcher need not be asked again

if sys.version_info < (3, 12):

    def run(watcher: Watcher, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        def on_call(frame: FrameType, event: str, _: Any) -> Any:
            tracer = None
            if id(frame.f_code) not in never_watched and watcher.watches(frame):
                tracer, frame.f_trace_lines, frame.f_trace_opcodes = _tracer(watcher, frame), False, True
            if _WRITES_LOCALS_BACK:
                frame.f_locals  # noqa: B018
            return tracer

        debugger = sys.gettrace()
        sys.settrace(on_call)
        try:
            return sys.call_tracing(function, arguments)  # this traces even at a debugger's prompt
        finally:
            sys.settrace(debugger)

    # `switch(None)` stops watching this thread, and `switch` of what `current` gave before that goes on.
    current: Callable[[], Any] = sys.gettrace
    switch: Callable[[Any], None] = sys.settrace

    # After each event, Python 3.10 copies `f_locals` back to the variables, over what another thread has
    # assigned to them meanwhile. Reading it last of all brings it up to date.
    _WRITES_LOCALS_BACK = sys.version_info < (3, 11)

    def _tracer(watcher: Watcher, frame: FrameType) -> Callable[..., None]:
        instructions, first_slot = frames.instructions(frame.f_code), frames.first_slot(frame)

        def on_event(frame: FrameType, event: str, result: Any) -> None:
            if event == "opcode":
                instruction = instructions.get(frame.f_lasti)
                allowed = instruction is None or watcher.allows(frame, instruction, first_slot)
            else:
                allowed = event != "return" or watcher.allows_return(frame, result)
            if not allowed:
                frame.f_trace = _Restart(frame, frame.f_trace)  # type: ignore[assignment]
                raise Stop
            if _WRITES_LOCALS_BACK:
                frame.f_locals  # noqa: B018

        return on_event

    class _Restart:
        """Keeps watch over the `finally` blocks that `Stop` passes through.

        When a trace function raises, Python turns tracing off, and then drops this from `f_trace`.
        """

        def __init__(self, frame: FrameType, on_event: Any) -> None:
            self.frame, self.on_event, self.on_call = frame, on_event, sys.gettrace()

        def __del__(self) -> None:
            sys.settrace(self.on_call)
            self.frame.f_trace = self.on_event

else:
    _EVENTS = sys.monitoring.events
    _lock, _runs = threading.RLock(), list[Watcher]()  # events are on, for all threads, while any has a run
    _instructions: dict[int, tuple[CodeType, dict[int, frames.Instruction]]] = {}  # by the code's `id`
    _tool = -1

    class _Thread(threading.local):
        watcher: Watcher | None = None
        first_slots: dict[FrameType, int] = {}  # of the frames that are watched

    _thread = _Thread()

    def run(watcher: Watcher, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        with _lock:
            sys.monitoring.set_events(_claimed_tool(), _EVENTS.PY_START | _EVENTS.PY_RESUME)
            _runs.append(watcher)
        outer = _thread.watcher, _thread.first_slots
        _thread.watcher, _thread.first_slots = watcher, {}
        try:
            return sys.call_tracing(function, arguments)  # this sends events even at a debugger's prompt
        finally:
            _thread.watcher, _thread.first_slots = outer
            with _lock:
                _runs.remove(watcher)
                if not _runs:
                    sys.monitoring.set_events(_tool, 0)
                    while _instructions:
                        sys.monitoring.set_local_events(_tool, _instructions.popitem()[1][0], 0)

    current = functools.partial(getattr, _thread, "watcher")
    switch = functools.partial(setattr, _thread, "watcher")

    def _claimed_tool() -> int:
        global _tool
        if _tool < 0:
            _tool = next(tool for tool in (4, 3, 5, 2, 1, 0) if sys.monitoring.get_tool(tool) is None)
            sys.monitoring.use_tool_id(_tool, "fusedrnn")
            sys.monitoring.register_callback(_tool, _EVENTS.PY_START, _on_start)
            sys.monitoring.register_callback(_tool, _EVENTS.PY_RESUME, _on_start)
            sys.monitoring.register_callback(_tool, _EVENTS.INSTRUCTION, _on_instruction)
            sys.monitoring.register_callback(_tool, _EVENTS.PY_RETURN, _on_return)
        return _tool

    def _on_start(code: CodeType, offset: int) -> Any:
        if id(code) in never_watched:
            return sys.monitoring.DISABLE
        if (watcher := _thread.watcher) is not None and watcher.watches(frame := sys._getframe(1)):
            _thread.first_slots[frame] = frames.first_slot(frame)
            if id(code) not in _instructions:
                _instructions[id(code)] = code, frames.instructions(code)
            sys.monitoring.set_local_events(_tool, code, _EVENTS.INSTRUCTION | _EVENTS.PY_RETURN)
        return None

    def _on_instruction(code: CodeType, offset: int) -> None:
        if (watcher := _thread.watcher) is not None and (first := _thread.first_slots.get(sys._getframe(1))):
            instruction = _instructions[id(code)][1].get(offset)
            if instruction is not None and not watcher.allows(sys._getframe(1), instruction, first):
                raise Stop

    def _on_return(code: CodeType, offset: int, result: Any) -> None:
        if (watcher := _thread.watcher) is not None and not watcher.allows_return(sys._getframe(1), result):
            raise Stop
