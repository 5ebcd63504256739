"""Notices when anything that was read from a model's modules has changed."""

from operator import is_
from typing import Any

from torch import nn


class Watch:
    """Asking it costs a small part of reading the modules again: no Python runs for each item."""

    def __init__(self) -> None:
        self._owners: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._modules: list[nn.Module] = []
        self._hooks: list[Any] = []
        self._seen: object = None

    def entry(self, owner: dict[str, Any], key: str) -> None:
        self._owners.append(owner)
        self._keys.append(key)
        self._values.append(owner.get(key))

    def module(self, module: nn.Module) -> None:
        self._modules.append(module)
        self._hooks += module._forward_hooks, module._forward_pre_hooks
        for key in ("forward", "_forward_hooks", "_forward_pre_hooks"):
            self.entry(module.__dict__, key)

    def _state(self) -> object:
        return [*map(type, self._modules), *map(len, self._hooks)]

    def start(self) -> None:
        self._seen = self._state()

    def is_unchanged(self) -> bool:
        entries = map(dict.get, self._owners, self._keys)
        return all(map(is_, entries, self._values)) and self._state() == self._seen
