"""Tells cheaply whether anything that decides a network's forward has changed."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.nn.parameter import is_lazy

_COLLECTIONS = frozenset({dict, OrderedDict, list, set})
_SIZE = attrgetter("dtype", "shape")


class Snapshot:
    """Modules' classes, attributes, hooks and tensors, by identity and address.

    It sees one level into the dicts, lists and sets among the attributes, which is where torch
    keeps submodules, weights and hooks, and PEFT its scales. It does not see a tensor's values.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        processors = [vars(module).get("processor") for module in modules]  # diffusers' attention
        self._objects = [*modules, *(each for each in processors if hasattr(each, "__dict__"))]
        self._kinds = list(map(type, self._objects))
        attributes = [vars(each).values() for each in self._objects]
        self._collections: list[Collection[Any]] = [
            *attributes,
            *(_live(x) for x in chain.from_iterable(attributes) if type(x) in _COLLECTIONS),
            *(vars(base).values() for base in {b for k in set(self._kinds) for b in k.__mro__}),
            vars(nn.functional).values(),
            every_module._global_forward_pre_hooks.values(),
            every_module._global_forward_hooks.values(),
        ]
        self._lengths = list(map(len, self._collections))
        self._filled = list(filter(None, self._collections))
        # Held, so that a new object cannot pass for an old one at the same address.
        self._items = list(chain.from_iterable(self._filled))
        tensors = (x for x in self._items if issubclass(type(x), Tensor))
        self._tensors = [x for x in tensors if not is_lazy(x) and x.layout is torch.strided]
        self._layouts = _layouts(self._tensors)

    def is_current(self) -> bool:
        """No tree is walked: the collections are live views, and any new module is in one."""
        return (
            list(map(len, self._collections)) == self._lengths
            and all(map(is_, chain.from_iterable(self._filled), self._items))
            and list(map(type, self._objects)) == self._kinds
            and _layouts(self._tensors) == self._layouts
        )


def _live(collection: Any) -> Collection[Any]:
    return dict.values(collection) if isinstance(collection, dict) else collection


def _layouts(tensors: list[Tensor]) -> list[list[Any]]:
    return [list(map(read, tensors)) for read in (Tensor.data_ptr, Tensor.stride, _SIZE)]
