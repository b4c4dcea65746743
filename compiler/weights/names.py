"""Finds a scheme's tensors among names that have gained or lost a prefix."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import product

from compiler.spec.scheme import Layout
from compiler.weights.checkpoint import Header

_WRAPPERS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"})
"""What torch.compile, FSDP and the like put before any module that they wrap."""
_PREFIXES = frozenset({"model", "module", "transformer", "base_model", "pretrained_model"})
"""What task classes, DDP, PEFT and TRL call the model that they hold."""


class TensorNames(Mapping[str, Header]):
    """A checkpoint's headers, which can also be looked up by the names that a scheme gives."""

    def __init__(self, headers: Mapping[str, Header], layouts: Iterable[Layout]) -> None:
        self._headers = headers
        self._prefixes = _PREFIXES | {part for layout in layouts for part in base_prefix(layout)}
        self._shared = _shared_prefix(headers)
        self._by_stem: dict[str, list[str]] = {}
        for name in headers:
            for stem in {self.stem(name), self.stored_stem(name)}:
                self._by_stem.setdefault(stem, []).append(name)

    def stem(self, name: str) -> str:
        """The name within the base model: without wrappers, and without the prefixes at its start."""
        parts = [part for part in name.split(".") if part not in _WRAPPERS]
        start = 0
        while start < len(parts) - 1 and parts[start] in self._prefixes:
            start += 1
        return ".".join(parts[start:])

    def stored_stem(self, name: str) -> str:
        """The stem of one of the checkpoint's own names."""
        return self.stem(name.removeprefix(self._shared))

    def stored(self, name: str) -> str:
        """The checkpoint's name for a scheme's. It is unchanged unless exactly one other tensor can be meant."""
        if name in self._headers:
            return name
        candidates = self._by_stem.get(self.stem(name), [])
        return candidates[0] if len(candidates) == 1 else name

    def __getitem__(self, name: str) -> Header:
        return self._headers[self.stored(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    def __len__(self) -> int:
        return len(self._headers)


def base_prefix(layout: Layout) -> list[str]:
    """The parts of a name that lead to the base model, which holds the list of layers: `a.b` in `a.b.h.{layer}`."""
    for storage in layout.storages():
        before, found, _ = layout.stored_name(storage.name).partition(".{layer}")
        if found:
            return before.split(".")[:-1] or layout.prefix.split(".")[:-1]
    return layout.prefix.split(".")[:-1]


def stored_layers(layout: Layout, names: TensorNames) -> dict[str, int]:
    """The layer of each tensor whose name starts like a rule's, up to `{layer}`, whether or not a rule binds it."""
    templates = (names.stem(layout.stored_name(name)) for storage in layout.storages() for name in storage.names)
    starts = {template.partition("{layer}")[0] for template in templates if "{layer}" in template}
    patterns = [re.compile(re.escape(start) + "([0-9]{1,9})") for start in sorted(starts)]
    layers = {}
    for name in names:
        for stem, pattern in product((names.stored_stem(name), names.stem(name)), patterns):
            if found := pattern.match(stem):
                layers[name] = int(found[1])
    return layers


def _shared_prefix(names: Iterable[str]) -> str:
    """What every name starts with can only be a wrapper, whatever it is called."""
    prefix = ""
    for parts in zip(*(name.split(".")[:-1] for name in names), strict=False):
        if len(set(parts)) > 1:
            break
        prefix += f"{parts[0]}."
    return prefix
