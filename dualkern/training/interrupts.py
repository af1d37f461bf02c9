"""Ctrl-C and SIGTERM, kept out of the moments when stopping would lose something."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


class Interrupts:
    """Notes either signal in `received`. Within `allowed`, either raises KeyboardInterrupt too.

    Ranks have to stop at the same step, so with `alone` false a signal is only ever noted.
    """

    def __init__(self, alone: bool) -> None:
        self.received, self._alone, self._raises = False, alone, False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # the others get no signals
            for number in (signal.SIGINT, signal.SIGTERM):
                self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        self._raises = True  # a run that began during this one may put this handler back
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        try:
            self._raises = self._alone
            yield
        finally:
            self._raises = False

    def _handle(self, *_: object) -> None:
        self.received = True
        if self._raises:
            raise KeyboardInterrupt
