"""A driver that compiles each launch for a real card, and runs the final TTGIR on a CPU, in ttsem."""

import ctypes
import functools
import gc
import itertools
import random
import threading
import time
from pathlib import Path

import numpy as np
import torch
import triton
import ttsem
from ttsem.pidraces import find_race
from ttsem.values import cast_to

from tests.helpers.dry_gpu import DryGpu

_DEADLOCK_SECONDS = 600


class Program(ttsem.Interp):
    """One program of a launch. It calls `pause(is_atomic)`, if that is set, before it writes to memory."""

    pause = None

    def eval_op(self, op):
        if self.pause and op.name in ("tt.atomic_rmw", "tt.store"):
            self.pause(op.name == "tt.atomic_rmw")
        super().eval_op(op)


class CompiledGpu(DryGpu):
    """A `DryGpu` whose launches run. An access outside the launch's tensors raises."""

    program_type = Program

    def parse(self, ttgir_path):
        return ttsem.parse(Path(ttgir_path).read_text())

    def launcher_cls(self, source, metadata):
        record, name = super().launcher_cls(source, metadata), metadata.name
        module = self.parse(triton.runtime.cache.get_cache_manager(metadata.hash).get_file(f"{name}.ttgir"))
        module.warps = metadata.num_warps
        types = [kind for _, kind in module.funcs[name].regions[0].blocks[0].args]

        def launch(x, y, z, stream, binary, _packed, _metadata, _enter_hook, _exit_hook, *arguments):
            record(x, y, z, stream, binary)
            flat = list(_run_time_arguments(source.signature.values(), arguments))
            tensors = [value for value in flat if isinstance(value, torch.Tensor)]
            if name.startswith("step_"):  # the optimizer's kernels read their addresses from a table
                tensors += _live_tensors()
            values = [_as_value(value, kind) for value, kind in zip(flat, types, strict=True)]
            memory = _memory_of(tensors)
            make_program = functools.partial(self.program_type, module, memory, (x, y, z))
            if metadata.launch_cooperative_grid and x > 1:  # ttsem's own race check knows no grid barrier
                _run_side_by_side(make_program, name, values, (x, y, z))
                return
            memory.trace()
            with np.errstate(all="ignore"):
                make_program().run_grid(name, values)
            assert not memory.access_overflow, f"{name} is too large to check for races between programs"
            race = find_race(memory.access_log)
            assert race is None, f"{name}: {race}"

        return launch


def _run_time_arguments(types, values):
    """A launch's arguments, flattened as the compiler flattens them."""
    for kind, value in zip(types, values, strict=True):
        if isinstance(kind, tuple):
            yield from _run_time_arguments(kind, value)
        elif kind != "constexpr":
            yield value


def _as_value(argument, kind):
    if isinstance(argument, torch.Tensor):
        return np.array(argument.data_ptr(), np.int64)
    return cast_to(np.asarray(argument), kind)


def _live_tensors():
    plain = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
    return [x for x in plain if x.layout == torch.strided and x.is_cpu]


def _memory_of(tensors):
    """The tensors' own storage, in place."""
    memory = ttsem.Memory()
    storages = (tensor.untyped_storage() for tensor in tensors)
    for base, size in {(storage.data_ptr(), storage.nbytes()) for storage in storages}:
        if size:
            memory.register(base, np.frombuffer((ctypes.c_char * size).from_address(base), np.uint8))
    return memory


def _run_side_by_side(make_program, name, values, grid):
    """Give each program a thread, so that the grid barrier can open. One runs at a time, picked at random."""
    turns = {index: threading.Semaphore(0) for index in itertools.product(*map(range, grid))}
    errors, draw, deadline = [], random.Random(0), time.monotonic() + _DEADLOCK_SECONDS

    def wake_one():
        if turns:
            draw.choice(list(turns.values())).release()

    def run(index):
        def pause(is_atomic):
            if errors or time.monotonic() > deadline:
                raise TimeoutError("the programs are waiting for one another")
            if is_atomic or draw.random() < 0.1:
                wake_one()
                turns[index].acquire()

        turns[index].acquire()
        try:
            program = make_program()
            program.pause = pause
            with np.errstate(all="ignore"):
                program.run(name, values, index)
        except BaseException as error:  # the launching thread raises it again
            errors.append(error)
        del turns[index]
        wake_one()

    threads = [threading.Thread(target=run, args=(index,)) for index in turns]
    for thread in threads:
        thread.start()
    wake_one()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
