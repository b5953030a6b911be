"""Dataclasses and enums as they were written. What Python adds to them changes with its version, and with use."""

import dataclasses
import enum
import inspect
import re
from collections.abc import Mapping

GENERATED_METHOD = re.compile(r"__(init|repr|eq|hash|lt|le|gt|ge|setattr|delattr)__")
ENUM_BOOKKEEPING = re.compile(r"_(?!missing_).*_")


def as_written(definition: object, entries: Mapping[str, object]) -> dict[str, object]:
    """A class's entries, with its fields or members in place of all that Python made from them."""
    if isinstance(definition, enum.EnumType):
        methods = {name: item for name, item in entries.items() if name.startswith("__") or not _is_bookkeeping(name)}
        return methods | {"members": dict(definition.__members__)}
    if dataclasses.is_dataclass(definition):
        written = {name: item for name, item in entries.items() if not _is_generated(name, item)}
        fields = [[name, *_default(field)] for name, field in definition.__dataclass_fields__.items()]
        return written | {"fields": fields}
    return dict(entries)


def parts_as_written(value: object) -> dict[str, object] | None:
    """What an enum's member or a dataclass with slots consists of. `None` for all else."""
    if isinstance(value, enum.Enum):
        own = {name: item for name, item in vars(value).items() if not _is_bookkeeping(name)}
        return {"type": type(value), "value": value.value, **own}
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        slots = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return {"type": type(value), **slots}
    return None


def _is_bookkeeping(name: str) -> bool:
    return ENUM_BOOKKEEPING.fullmatch(name) is not None


def _is_generated(name: str, item: object) -> bool:
    if not (GENERATED_METHOD.fullmatch(name) and inspect.isfunction(item)):
        return False
    return inspect.unwrap(item).__code__.co_filename == "<string>"


def _default(field: dataclasses.Field) -> list[object]:
    return [given for given in (field.default, field.default_factory) if given is not dataclasses.MISSING]
