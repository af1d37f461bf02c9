"""Starts, asks and stops the processes that serve one row of `dualkern bench sample`."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from . import sample_worker as worker
from .samplers import COMPILED_PEERS, Build


class RowProcesses:
    """Sets the row up in the background. Its processes write what they print to one log."""

    def __init__(self, name: str, build: Build, setting: worker.Setting, logs: Path) -> None:
        self._setting, self._log = setting, logs / name
        groups, on_cuda = [setting.batch_sizes], setting.device.type == "cuda"
        if on_cuda and name in COMPILED_PEERS:  # each batch size takes minutes to compile
            groups = [(size,) for size in setting.batch_sizes]
        # A fork server imports once for all rows, but that touches CUDA, which a fork cannot use.
        context = multiprocessing.get_context("spawn" if on_cuda else "forkserver")
        context.set_forkserver_preload([worker.__name__, "dualkern.models.fused"])

        self._pool_of: dict[int, ProcessPoolExecutor] = {}
        self._processes: list[Future[int]] = []
        self._reports: list[Future[dict[str, Any]]] = []
        for sizes in groups:
            pool, own = ProcessPoolExecutor(1, context), setting._replace(batch_sizes=sizes)
            self._pool_of |= dict.fromkeys(sizes, pool)
            self._processes.append(pool.submit(worker.start, own, self._log))
            self._reports.append(pool.submit(worker.set_up, name, build, own))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def report(self, deadline: float | None) -> dict[str, Any]:
        """Waits for every batch size to be ready, and describes the first."""
        for report in self._reports:
            report.result(deadline and deadline - time.monotonic())
        return self._reports[0].result()

    def exact_results(self) -> dict[str, Any]:
        pool = self._pool_of[self._setting.batch_sizes[0]]
        return pool.submit(worker.exact_results, self._setting).result()

    def burst(self, size: int) -> float:
        return self._pool_of[size].submit(worker.burst, size, self._setting.device).result()

    def stop(self) -> None:
        for process, report in zip(self._processes, self._reports, strict=True):
            if not report.done():
                with suppress(ProcessLookupError, BrokenExecutor):
                    os.kill(process.result(), signal.SIGKILL)
        for pool in self._pool_of.values():
            pool.shutdown()

    def reason(self, error: Exception) -> str:
        if isinstance(error, BrokenExecutor):
            printed = self._log.read_text(errors="replace") if self._log.exists() else ""
            return ": ".join(["its process crashed", *printed.strip().splitlines()[-1:]])
        if isinstance(error, TimeoutError):
            return "not ready in time; raise --seconds"
        if isinstance(error, ImportError):
            return f"{error}; pip install 'dualkern[peers]'"
        return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
