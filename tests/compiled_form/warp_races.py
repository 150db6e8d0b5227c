"""Drivers that also look for races between the warps of one program. Each race found goes into `RACES`."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np
import ttsem
from triton._C.libtriton import ir, nvidia, passes
from ttsem.races import RaceInterp

from tests.compiled_form.gpu import CompiledGpu, Program

RACES = set()

# For each op that touches global memory: what it does, and which of its operands is the mask.
_ACCESSES = {
    "tt.load": ("read", 1),
    "ttg.async_copy_global_to_local": ("read", 2),
    "tt.store": ("write", 2),
    "tt.atomic_rmw": ("atomic", 2),
}
_holders = {}


def _source_lines(op_text):
    places = re.findall(r'(\w+\.py)":(\d+)', op_text[op_text.rfind(" loc(") :])
    return " < ".join(f"{file}:{line}" for file, line in places[:3])


class _Access(NamedTuple):
    kind: str
    op: Any
    addresses: np.ndarray  # sorted and distinct
    warps: np.ndarray  # for each address, a bit for each warp that touched it

    def races_with(self, other):
        if self.kind == other.kind != "write":
            return False
        if self.addresses[0] > other.addresses[-1] or other.addresses[0] > self.addresses[-1]:
            return False
        _, here, there = np.intersect1d(
            self.addresses, other.addresses, assume_unique=True, return_indices=True
        )
        warps = self.warps[here] | other.warps[there]
        return (warps & (warps - 1)).any()  # more than one bit is set


class _GlobalMemoryProgram(Program):
    """Two warps may not touch one address, unless both read, between two block barriers of the source."""

    def run(self, *args):
        self.since_barrier = []
        return super().run(*args)

    def eval_op(self, op):
        if op.name == "ttg.barrier":
            self.since_barrier = []
        elif op.name in _ACCESSES and (access := self._access(op)):
            for earlier in filter(access.races_with, self.since_barrier):
                first, second = (f"{x.kind} at {_source_lines(x.op.text)}" for x in (earlier, access))
                RACES.add(f"{first}, then {second}")
            self.since_barrier.append(access)
        super().eval_op(op)

    def _access(self, op):
        kind, mask_index = _ACCESSES[op.name]
        addresses, holders = np.asarray(self.value(op.operands[0])), self._holders(op.operand_types[0])
        if kind != "read":
            holders = holders & -holders  # of the warps that hold an element, only the first writes it
        mask = (
            np.asarray(self.value(op.operands[mask_index]), bool) if len(op.operands) > mask_index else True
        )
        mask = np.broadcast_to(mask, addresses.shape)
        distinct, places = np.unique(addresses[mask], return_inverse=True)
        warps = np.zeros(len(distinct), np.int64)
        np.bitwise_or.at(warps, places, np.asarray(holders)[mask])
        return _Access(kind, op, distinct, warps) if len(distinct) else None

    def _holders(self, tensor_type):
        """For each element of such a tensor, a bit for each warp that holds it."""
        warps = self.module.warps
        if not tensor_type.shape:
            return np.array((1 << warps) - 1)
        key = tensor_type.encoding, tuple(tensor_type.shape), warps
        if key not in _holders:
            layouts, bits = (
                RaceInterp(self.module, None, num_warps=warps),
                np.zeros(tensor_type.shape, np.int64),
            )
            for warp in range(warps):
                bits[tuple(layouts.warp_coords(tensor_type, warp))] |= 1 << warp
            assert bits.all(), "an element belongs to no warp"
            _holders[key] = bits
        return _holders[key]


class GlobalMemoryRaces(CompiledGpu):
    program_type = _GlobalMemoryProgram


@functools.cache
def _layout_caches(warps):
    """ttsem would work these out again for every program."""
    return {}, {}


class _SharedMemoryProgram(Program, RaceInterp):
    """ttsem's own check of shared memory."""

    def __init__(self, module, memory, grid):
        RaceInterp.__init__(self, module, memory, grid, module.warps, 32)
        self.step_budget = 10**9
        self._layouts, self._shared_inverse = _layout_caches(module.warps)

    def run(self, *args):
        self.epoch[0] += 1
        super().run(*args)
        for race in self.races:
            first, second = (f"{x.kind} at {_source_lines(x.op)}" for x in (race.first, race.second))
            RACES.add(f"shared memory: {first}, then {second}")
        self.races, self.accesses, self.pending, self.by_epoch = [], [], [], {}


class SharedMemoryRaces(CompiledGpu):
    program_type = _SharedMemoryProgram

    def parse(self, ttgir_path):
        """First run the compiler's passes that place the shared buffers and add the barriers around them."""
        context = ir.context()
        ir.load_dialects(context)
        nvidia.load_dialects(context)
        module, manager = ir.parse_mlir_module(ttgir_path, context), ir.pass_manager(context)
        passes.convert.add_scf_to_cf(manager)
        passes.ttgpuir.add_allocate_shared_memory(manager)
        manager.run(module, "allocate")
        allocation = passes.analysis.allocation(module)
        passes.analysis.membar(allocation).run()
        return ttsem.parse(str(module))
