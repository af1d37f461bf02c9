"""The processes that torchrun started, or this one alone."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import distributed

T = TypeVar("T")


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1
    hosts: Any = None  # a gloo group: talking over it never waits for a GPU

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
        distributed.all_gather_object(outcomes, outcome, self.hosts)
        for result in (outcome, *outcomes):
            if isinstance(result, Exception):
                raise result
        return outcomes

    def lead(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        results: list[Any] = self.gather(work if self.leads else lambda: None)
        return results[0]

    def highest(self, value: int) -> int:
        shared = torch.tensor(value, device="cpu")
        if self.size > 1:
            distributed.all_reduce(shared, distributed.ReduceOp.MAX, self.hosts)
        return int(shared)


def join_ranks(device: torch.device) -> Ranks:
    if not distributed.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return Ranks()
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(distributed.destroy_process_group)
    return _ranks_of(distributed.group.WORLD)


def own_device(device: torch.device | str) -> torch.device:
    """Under torchrun, a GPU without an index is this process's own."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {device}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.empty(0, device=device).device


@cache
def _ranks_of(world: Any) -> Ranks:
    # One rank may check a large data set, or finish its share of a job, long after the others.
    hosts = distributed.new_group(backend="gloo", timeout=timedelta(days=7))
    return Ranks(world.rank(), world.size(), hosts)
