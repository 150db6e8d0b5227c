"""This process's place among torchrun's workers. Without torchrun it is the only one."""

import contextlib
import dataclasses
import datetime
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fusedrnn
from fusedrnn.trainer.errors import RunFailed, UserError

# The timeout is long so that the watchdog, which writes the stacks, is the first to notice a stall.
_COLLECTIVE_TIMEOUT = datetime.timedelta(hours=1)


def choose_device(name: str | None) -> torch.device:
    """The device that was named, or else a GPU if there is one. Each local worker takes its own GPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]  # PyTorch may go on to list its back ends
        raise UserError(f"--device {name or 'cuda'} cannot be used: {cause}") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@dataclasses.dataclass(frozen=True)
class Workers:
    """Every worker must call these methods in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def all_gather(self, numbers: list[float]) -> list[list[float]]:
        """Each worker's numbers, by rank."""
        if self.size == 1:
            return [numbers]
        own = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(everyone, own)
        return torch.stack(everyone).tolist()

    def gather(self, data: bytes) -> list[bytes]:
        """Each worker's data on the first worker, and an empty list on the others."""
        if self.size == 1:
            return [data]
        everyone: Any = [None] * self.size if self.rank == 0 else None
        dist.gather_object(data, everyone)
        return everyone or []

    def from_first(self, function: Callable[[], Any]) -> Any:
        """Run `function` on the first worker. All get its result, or raise its `UserError`."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = function()
            except UserError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    def sharing_gradients(self, model: nn.Module) -> nn.Module:
        if self.size == 1:
            return model
        wrapper: Any = fusedrnn.distributed.data_parallel(model)
        wrapper.register_comm_hook(self.size, _average_each_gradient)
        return wrapper


def _average_each_gradient(size: int, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Reduce tensor by tensor, so that a resumed run gets the same bits.

    The order of a sum over three or more workers depends on an element's place in what is reduced,
    and DDP lays its buckets out anew after each process's first step.
    """
    buffer = bucket.buffer().div_(size)
    for work in [dist.all_reduce(gradient, async_op=True) for gradient in bucket.gradients()]:
        work.wait()
    done: Any = torch.futures.Future(devices=[buffer.device] if buffer.is_cuda else None)
    done.set_result(buffer)
    return done


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[Workers]:
    """Join torchrun's process group, if there is one, for the length of the block."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Workers(device)
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=_COLLECTIVE_TIMEOUT))
    # torchrun's store outlives a restart, and still holds the addresses of the workers that have gone.
    store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield Workers(device, rank, size)
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):  # gloo raises a bare RuntimeError
            raise RunFailed(f"worker {rank} lost the others: {str(error).splitlines()[0]}") from None
        raise
    finally:
        if device.type != "cuda":  # NCCL would wait here for workers that may be gone
            dist.destroy_process_group()
    if dist.is_initialized():
        dist.destroy_process_group()
