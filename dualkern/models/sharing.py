"""Lets threads share modules whose modes, classes or weights change while they are in use."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import nn

_changed = threading.Condition()
_claims: dict[object, tuple[int, Sequence[nn.Module]]] = {}  # each has a thread and its modules
_evaluating: Counter[int] = Counter()  # how many calls keep each module out of training mode


@contextmanager
def exclusive_use(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Waits until no other thread uses any of these modules. A thread may nest its own uses."""
    thread, claim = threading.get_ident(), object()

    def are_free() -> bool:
        taken = {id(m) for owner, used in _claims.values() if owner != thread for m in used}
        return not taken or taken.isdisjoint(map(id, modules))

    try:
        with _changed:
            _changed.wait_for(are_free)
            _claims[claim] = thread, modules
        yield
    finally:
        with _changed:
            _claims.pop(claim, None)
            _changed.notify_all()


@contextmanager
def eval_mode() -> Iterator[Callable[[Sequence[nn.Module]], None]]:
    """Yields a function that puts modules in eval mode, until the last such context has ended."""
    held: dict[int, nn.Module] = {}

    def hold(modules: Sequence[nn.Module]) -> None:
        with _changed:
            for module in [m for m in modules if m.training or id(m) in _evaluating]:
                _evaluating[id(module)] += id(module) not in held
                held[id(module)] = module
                _set_training(module, False)

    try:
        yield hold
    finally:
        with _changed:
            for key, module in held.items():
                _evaluating[key] -= 1
                if not _evaluating[key]:
                    del _evaluating[key]
                    _set_training(module, True)


def _set_training(module: nn.Module, training: bool) -> None:
    """A module's __setattr__ is slow. Scripted and compiled ones keep the flag elsewhere."""
    if "training" in module.__dict__:
        module.__dict__["training"] = training
    else:
        module.training = training
