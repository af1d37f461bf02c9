"""The processes that torchrun started, or this one alone."""

import atexit
import gc
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import distributed

T = TypeVar("T")

# Only torch may own a group: see _leave.
_groups: WeakValueDictionary[str, Any] = WeakValueDictionary()


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails they all raise its error, so none is left waiting."""
        if self.size == 1:
            return [work()]
        outcome: T | Exception
        try:
            outcome = work()
        except Exception as error:
            outcome = error
        outcomes: list[Any] = [None] * self.size
        distributed.all_gather_object(outcomes, outcome, _hosts())
        for result in (outcome, *outcomes):
            if isinstance(result, Exception):
                raise result
        return outcomes

    def lead(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        results: list[Any] = self.gather(work if self.leads else lambda: None)
        return results[0]

    def highest(self, value: int) -> int:
        if self.size == 1:
            return value
        shared = torch.tensor(int(value), device="cpu")
        distributed.all_reduce(shared, distributed.ReduceOp.MAX, _hosts())
        return int(shared)


ALONE = Ranks()


def join_ranks(device: torch.device) -> Ranks:
    if not distributed.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return ALONE
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    _hosts()  # made now, while the ranks are together
    return Ranks(distributed.get_rank(), distributed.get_world_size())


def own_device(device: torch.device | str) -> torch.device:
    """Under torchrun, a GPU without an index is this process's own."""
    device = torch.device(device)
    found = torch.accelerator.current_accelerator()
    if device.type not in ("cpu", "meta", "cuda", found and found.type):
        raise ValueError(f"device {device}: this torch has no such device; use cpu or cuda")
    if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {device}: torch sees {torch.cuda.device_count()} GPUs; use cpu")
    return torch.empty(0, device=device).device


def _hosts() -> Any:
    """A gloo group: talking over it never waits for a GPU."""
    if (group := _groups.get("hosts")) is None:
        # One rank may check a large data set, or finish its share of a job, long after the others.
        group = _groups["hosts"] = distributed.new_group(backend="gloo", timeout=timedelta(days=7))
    return group


def _leave() -> None:
    """Ends gloo's threads, which happens only when the last reference to their group goes.

    A thread needs the interpreter to free the tensors of its last exchange. If it asks once the
    interpreter is shutting down, the process aborts.
    """
    gc.collect()  # a finished DistributedDataParallel holds its group in a cycle
    if distributed.is_initialized():
        distributed.destroy_process_group()
