"""Nested settings by their flat names, as the command line has them."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

Settings = TypeVar("Settings", bound=Any)


def flat(settings: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for each in fields(settings):
        value = getattr(settings, each.name)
        values |= flat(value) if is_dataclass(value) else {each.name: value}
    return values


def with_settings(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Names that `settings` lacks are passed over."""
    own = {each.name: getattr(settings, each.name) for each in fields(settings)}
    values = {n: with_settings(v, changes) if is_dataclass(v) else changes.get(n, v) for n, v in own.items()}
    return replace(settings, **values)
