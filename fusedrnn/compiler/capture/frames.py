"""All that depends on the version of CPython: its instructions, and where a frame keeps their operands.

A tracer is told which instruction comes next, but Python has no call that says what the instruction
will act on. So this reads the frame's memory, as Dynamo and profilers do. Its one write there
is `substitute`.
"""

import contextlib
import ctypes
import dis
import functools
import inspect
import re
import sys
from _ctypes import Py_DECREF, Py_INCREF, PyObj_FromPtr
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

_VERSION = sys.version_info[:2]
# A header of 16 bytes rules out 32-bit and free-threaded builds, whose frames differ.
READABLE = sys.implementation.name == "cpython" and _VERSION <= (3, 14) and object.__basicsize__ == 16

_WORDS = (ctypes.c_size_t * (sys.maxsize // 8)).from_address(0)  # all memory, indexed by address // 8
_INT = 0xFFFFFFFF  # the half of a word that a C int fills
_TAG = 1  # Python 3.14 marks some references in their lowest bit


class Instruction(NamedTuple):
    kind: str
    name: Any  # of the variable or the attribute
    start: int  # its operands are in these slots of the frame
    stop: int


def first_slot(frame: FrameType) -> int:
    """Where `localsplus` lies in `_WORDS`. It holds the frame's variables, and then its stack."""
    if _VERSION == (3, 10):
        return (id(frame) + FrameType.__basicsize__) // 8 - 1
    interpreter_frame = _WORDS[id(frame) // 8 + 3]  # f_frame
    return interpreter_frame // 8 + (10 if _VERSION == (3, 14) else 9)


def operands(first: int, instruction: Instruction, unshared: dict[int, Any]) -> list[Any]:
    """Those of the instruction that is about to run, in the frame with this `first_slot`.

    `unshared` gains, by its `id`, each operand to which nothing else refers.
    """
    found = []
    for word in _WORDS[first + instruction.start : first + instruction.stop]:
        if address := word & ~_TAG:  # a call may have an empty slot for `self`
            if _WORDS[address // 8] & _INT == 1:  # the count of references
                unshared[address] = PyObj_FromPtr(address)
            found.append(PyObj_FromPtr(address))
    return found


def last_operand_id(first: int, instruction: Instruction) -> int:
    return _WORDS[first + instruction.stop - 1] & ~_TAG


def substitute(first: int, instruction: Instruction, old_id: int, new: Any) -> None:
    """Give the instruction that is about to run `new` in place of an operand. Its slot owns a reference."""
    slots = range(first + instruction.start, first + instruction.stop)
    slot = next(slot for slot in slots if _WORDS[slot] & ~_TAG == old_id)
    old, is_borrowed = PyObj_FromPtr(old_id), _WORDS[slot] & _TAG
    Py_INCREF(new)
    _WORDS[slot] = id(new)
    if not is_borrowed:
        Py_DECREF(old)


def _variable_count(code: CodeType) -> int:
    own = code.co_varnames + code.co_cellvars
    return len(own if _VERSION == (3, 10) else set(own)) + len(code.co_freevars)


def variables(frame: FrameType) -> list[Any]:
    """The arguments come first, and the cells of the free variables last. One that is not set is None."""
    first = first_slot(frame)
    words = _WORDS[first : first + _variable_count(frame.f_code)]
    return [PyObj_FromPtr(word & ~_TAG) if word > _TAG else None for word in words]


def arguments(frame: FrameType) -> list[Any]:
    """With the tuple of `*args` and then the dict of `**kwargs`, if the function takes them."""
    code, values = frame.f_code, variables(frame)
    stars = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    found = values[: code.co_argcount + code.co_kwonlyargcount + stars]
    for index, name in enumerate(code.co_varnames[: len(found)]):
        if name in code.co_cellvars:  # an inner function uses it
            place = code.co_nlocals + code.co_cellvars.index(name) if _VERSION == (3, 10) else index
            with contextlib.suppress(AttributeError, ValueError):  # the cell is not yet made, or is empty
                found[index] = values[place].cell_contents
    return found


# For each instruction that matters: its kind, and its operands as a fixed number plus a multiple of its
# argument. One that "takes" its operands only iterates over them, or puts them in a variable or a container.
_KINDS = {
    name: entry
    for names, entry in {
        "CALL CALL_METHOD CALL_FUNCTION_KW": ("calls", 2, 1),
        "CALL_FUNCTION": ("calls", 1, 1),
        "CALL_KW": ("calls", 3, 1),
        "CALL_FUNCTION_EX": ("calls_with_stars", 2 if _VERSION == (3, 10) else 3, 1),
        "SETUP_WITH BEFORE_WITH": ("enters", 1, 0),
        "LOAD_ATTR LOAD_METHOD": ("gets_attribute", 1, 0),
        "MATCH_CLASS": ("matches", 3, 0),
        "CONTAINS_OP": ("searches", 2, 0),
        "STORE_ATTR": ("sets_attribute", 2, 0),
        "STORE_SUBSCR": ("sets_item", 3, 0),
        "STORE_SLICE": ("sets_item", 4, 0),
        "DELETE_ATTR": ("changes", 1, 0),
        "DELETE_SUBSCR INPLACE": ("changes", 2, 0),
        "BINARY_SUBSCR": ("gets_item", 2, 0),
        "STORE_GLOBAL DELETE_GLOBAL": ("sets_global", 0, 0),
        "STORE_DEREF": ("sets_cell", 1, 0),
        "DELETE_DEREF": ("sets_cell", 0, 0),
        "STORE_FAST STORE_FAST_LOAD_FAST COPY DUP_TOP LIST_APPEND MAP_ADD LIST_EXTEND": ("takes", 1, 0),
        "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX SET_UPDATE": ("takes", 1, 0),
        "STORE_FAST_STORE_FAST": ("takes", 2, 0),
        "BUILD_LIST BUILD_TUPLE": ("takes", 0, 1),
        "BUILD_CONST_KEY_MAP": ("takes", 1, 1),
        "BUILD_MAP": ("takes", 0, 2),
    }.items()
    for name in names.split()
}

_NEVER_GO_ON = frozenset(
    "RETURN_VALUE RETURN_CONST RAISE_VARARGS RERAISE JUMP_FORWARD JUMP_ABSOLUTE JUMP_BACKWARD "
    "JUMP_BACKWARD_NO_INTERRUPT".split()
)


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> dict[int, Instruction]:
    """Those that matter to a watcher, by the `f_lasti` that announces them."""
    found, offsets, depths = dict[int, Instruction](), [], _stack_depths(code)
    for each in dis.get_instructions(code):
        offsets.append(each.offset)
        name, argument = each.opname, each.arg or 0
        if name == "EXTENDED_ARG":  # some versions announce only this prefix of an instruction
            continue
        if name.startswith("INPLACE_") or (name == "BINARY_OP" and each.argrepr.endswith("=")):
            name = "INPLACE"
        elif name == "BINARY_OP" and each.argrepr == "[]":
            name = "BINARY_SUBSCR"
        elif name == "RETURN_VALUE" and code.co_name == "__iter__":  # a `for` is about to advance the result
            name = "GET_ITER"
        elif name == "CALL_FUNCTION_EX" and _VERSION == (3, 14):  # it always has a slot for keywords
            argument = 1
        if name in _KINDS and each.offset in depths:
            kind, fixed, multiple = _KINDS[name]
            stop = _variable_count(code) + depths[each.offset]
            start = stop - fixed - multiple * argument
            found |= dict.fromkeys(offsets, Instruction(kind, each.argval, start, stop))
        offsets = []
    return found


def _stack_depths(code: CodeType) -> dict[int, int]:
    """How many slots of the stack are full before each instruction that can be reached, by its offset."""
    bytecode = dis.Bytecode(code)
    listed, depths = list(bytecode), {}
    places = {each.offset: place for place, each in enumerate(listed)}
    handlers = getattr(bytecode, "exception_entries", ())
    pending = [(0, 0), *((places[each.target], each.depth + each.lasti + 1) for each in handlers)]
    while pending:
        place, depth = pending.pop()
        while (each := listed[place]).offset not in depths:
            depths[each.offset] = depth
            if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
                if each.opname != "END_ASYNC_FOR":  # it names a place, but does not go there
                    pending.append((places[each.argval], depth + _stack_effect(each, jump=True)))
            if each.opname in _NEVER_GO_ON:
                break
            place, depth = place + 1, depth + _stack_effect(each, jump=False)
    if min(depths.values()) < 0 or max(depths.values()) > code.co_stacksize:
        raise ValueError(f"the stack of {code.co_name} cannot be followed")
    return depths


def _stack_effect(instruction: dis.Instruction, jump: bool) -> int:
    """`dis` counts a few effects at another instruction than the one that has them."""
    if instruction.opname == "CALL":
        return -1 - (instruction.arg or 0)
    known = {"PRECALL": 0, "GEN_START": 0, "RETURN_GENERATOR": 1}
    if instruction.opname in known:
        return known[instruction.opname]
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


# How each version begins a function, and spells `if state is None:`.
_BEGINS_WITH_TEST = re.compile(
    r"((MAKE_CELL|COPY_FREE_VARS|RESUME) )*LOAD_FAST:state "
    r"(LOAD_CONST:None IS_OP:is POP_JUMP_IF_FALSE|POP_JUMP(_FORWARD)?_IF_NOT_NONE)"
)


def _spelled(listed: Iterable[dis.Instruction], state: str) -> str:
    notes = {("LOAD_FAST", state): ":state", ("LOAD_CONST", None): ":None", ("IS_OP", 0): ":is"}
    names = ((each.opname.removesuffix("_BORROW"), each.argval) for each in listed)
    return " ".join(name + notes.get((name, value), "") for name, value in names)


def tests_for_none(code: CodeType, state: str) -> bool:
    """Whether the code anywhere compares this variable with None."""
    return bool(re.search(r":state (LOAD_CONST:None|\w+_NONE)", _spelled(dis.get_instructions(code), state)))


@functools.lru_cache(maxsize=1024)
def default_of_state(forward: CodeType) -> CodeType | None:
    """If `forward(self, input, state)` begins `if state is None: state = ...`, code that returns that value.

    The block must not branch or assign another argument. All that follows it is then the same, whether
    `forward` is given None or the value.
    """
    if forward.co_argcount < 3:
        return None
    listed, state = list(dis.get_instructions(forward)), forward.co_varnames[2]
    jump = next((k for k, each in enumerate(listed) if "JUMP" in each.opname), 0)
    if not _BEGINS_WITH_TEST.fullmatch(_spelled(listed[: jump + 1], state)):
        return None
    *block, last = (each for each in listed[jump:] if each.offset < listed[jump].argval)
    arguments = inspect.getargs(forward)
    names = {*arguments.args, arguments.varargs, arguments.varkw}
    for each in block[1:]:
        assigns = each.opname.startswith(("STORE", "DELETE"))
        if each.is_jump_target or re.search("JUMP|RETURN|FOR_ITER", each.opname):
            return None
        if assigns and not names.isdisjoint(each.argval if type(each.argval) is tuple else [each.argval]):
            return None
    if (last.opname, last.argval) != ("STORE_FAST", state):
        return None
    code = bytearray(forward.co_code)
    code[last.offset : last.offset + 2] = dis.opmap["RETURN_VALUE"], 0
    return forward.replace(co_code=bytes(code))
