"""Runs a `Loop` that has strips. Threads take strips and need no barrier, so one sequence can use them all.

A task is one of the equal parts into which a row's strips are divided. Where parts add to the same columns,
or would write to the same cache lines, each has a copy of that buffer, and the copies are added up in order.
So for one number of threads the result has the same bits on every run.
"""

from __future__ import annotations

import array
import math
from typing import Any

import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from fusedrnn.cpu.runtime.kernel import Kernel
from fusedrnn.cpu.runtime.memory import GAP, floats
from fusedrnn.cpu.runtime.pointers import Floats, Longs, at
from fusedrnn.cpu.runtime.threads import ThreadGroup, own_range
from fusedrnn.cpu.scan.launch import addresses_of
from fusedrnn.cpu.scan.strip_work import FIELDS, STRIP_TYPE, StripWork, compile_strip_work
from fusedrnn.records.loops import Carry, Direction, Loop

_WORK_PER_THREAD = 1 << 20  # elements of the passes' values, over all steps, that repay one more thread
_ROWS_PER_THREAD = 8  # with this many, whole rows divide the work evenly enough

_strip_work: dict[str, StripWork] = {}  # by the loop's digest


@intrinsic
def _call_strip(_: Any, function: Any, addresses: Any, memory: Any, numbers: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        unpacked = (b.extract_value(args[3], k) for k in range(len(numbers)))
        b.call(b.inttoptr(args[0], STRIP_TYPE.as_pointer()), [*args[1:3], *unpacked])

    return types.void(types.int64, addresses, memory, numbers), emit


@Kernel
def strips(
    group: ThreadGroup,
    function: int,
    addresses: Longs,  # [parts, addresses_stride]
    addresses_stride: int,
    memory: Floats,  # [threads, memory_stride]
    memory_stride: int,
    steps: int,
    rows: int,
    reverse: int,
    count: int,  # of the strips in a row
    parts: int,
) -> None:
    first, stop = own_range(group, rows * parts)
    for task in range(first, stop):
        row, part = divmod(task, parts)
        tensors, own = at(addresses, part * addresses_stride), at(memory, group.rank * memory_stride)
        for number in range(count * part // parts, count * (part + 1) // parts):
            _call_strip(function, tensors, own, (steps, reverse, row, number))


def run_strips(loop: Loop, direction: Direction, steps: int, rows: int) -> None:
    """Run the loop on float32 tensors."""
    code = _strip_work.get(loop.digest) or _strip_work.setdefault(loop.digest, compile_strip_work(loop))
    work = steps * rows * sum(each.width * len(each.values) for each in loop.passes)
    threads = max(1, min(torch.get_num_threads(), work // _WORK_PER_THREAD, rows * code.strips))
    parts = 1 if rows >= _ROWS_PER_THREAD * threads else min(threads // math.gcd(rows, threads), code.strips)

    tensors = [
        Carry(torch.zeros_like(x.final), x.final) if isinstance(x, Carry) and x.initial is None else x
        for x in direction.tensors
    ]
    # Parts that have whole heads, say, never add to one column, but they may still write to one cache line.
    meeting = code.narrow if parts > 1 else frozenset()
    meeting |= code.summed if code.apart % parts else frozenset()
    sums = {k: x for k, x in enumerate(tensors) if k in meeting and isinstance(x, Tensor)}
    for index, tensor in sums.items():
        if loop.buffers[index].kind == "step":
            tensor.fill_(-0.0)  # adding this changes nothing, whereas 0.0 would make 0.0 of a result of -0.0
    copies = [sums, *({k: torch.full_like(x, -0.0) for k, x in sums.items()} for _ in range(1, parts))]
    by_part = [own.get(k, x) for own in copies for k, x in enumerate(tensors)]
    table = array.array("q")
    for x in by_part:
        table.extend(addresses_of(x))
        table.extend(x.stride()[:2] if isinstance(x, Tensor) and x.dim() > 1 else (0, 0))
    memory = floats(threads, code.floats + GAP)
    addresses = table.buffer_info()[0], FIELDS * len(tensors), memory.data_ptr(), memory.stride(0)
    strips.start([code.address, *addresses, steps, rows, direction.reverse, code.strips, parts], threads)
    for own in copies[1:]:
        for index, tensor in own.items():
            sums[index] += tensor
