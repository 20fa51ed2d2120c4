"""From other people's layer names to the twin's."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hitan_jax.errors import HitanError

Target = str | list[str] | list[list[str]]
Blocks = list[list[str]]
"""The twin's tensors that one foreign tensor holds, laid out as in a block matrix of [outputs, inputs]."""

BRACES = re.compile(r"\{([^{}]*)\}")


@dataclass(frozen=True)
class NameMap:
    """A name stands for the tensor of that name and for everything below it. The longest match wins."""

    rules: Mapping[str, Blocks] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    """Their layers that play no part in scoring."""
    without_bias: tuple[str, ...] = ()
    """Our layers for which they have no bias."""

    @classmethod
    def parse(cls, names: Mapping[str, Target], ignore: Iterable[str], without_bias: Iterable[str]) -> "NameMap":
        """Braces are expanded as in a shell, on both sides in step."""
        rules: dict[str, Blocks] = {}
        for theirs, target in names.items():
            rows = [[row] if isinstance(row, str) else row for row in ([target] if isinstance(target, str) else target)]
            if not rows or not all(rows):
                raise HitanError(f"{theirs!r} is mapped to nothing. List it under `ignore` to leave it out.")
            if any(_choices(ours) != _choices(theirs) for row in rows for ours in row):
                raise HitanError(f"{theirs!r} and {target!r} need the same number of braces, and of choices in each.")
            for index, name in enumerate(_expand(theirs)):
                if name in rules:
                    raise HitanError(f"{name!r} is mapped twice.")
                rules[name] = [[_expand(ours)[index] for ours in row] for row in rows]
        return cls(rules, _expand_all(ignore), _expand_all(without_bias))

    def destination(self, name: str) -> Blocks | None:
        """None for a tensor that is ignored. A name without a rule stays as it is."""
        match = max((each for each in (*self.ignored, *self.rules) if _covers(each, name)), key=len, default=None)
        if match is None:
            return [[name]]
        if match in self.ignored:
            return None
        return [[ours + name.removeprefix(match) for ours in row] for row in self.rules[match]]

    def unused(self, names: Iterable[str]) -> list[str]:
        """The entries that match none of `names`, and so are probably mistyped."""
        names = list(names)
        return [each for each in (*self.rules, *self.ignored) if not any(_covers(each, name) for name in names)]


def _covers(prefix: str, name: str) -> bool:
    return name == prefix or name.startswith(f"{prefix}.")


def _choices(pattern: str) -> list[int]:
    return [group.count(",") + 1 for group in BRACES.findall(pattern)]


def _expand(pattern: str) -> list[str]:
    return [
        "".join(map(str.strip, parts)) for parts in itertools.product(*(p.split(",") for p in BRACES.split(pattern)))
    ]


def _expand_all(patterns: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for pattern in patterns for name in _expand(pattern))
