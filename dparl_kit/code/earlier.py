"""Recognising the code of runs that releases 0.3 to 0.5 stored."""

import enum
import re
import types
from collections.abc import Iterator, Mapping

from dparl_kit.code.description import Code, Definition, Parts, Piece, plain_parts
from dparl_kit.code.syntax import FunctionNode, functions_at

EARLIER_RELEASES = ("0.3.", "0.4.", "0.5.")
LIST_ITEM = re.compile(r"[^_.][^.]*\.\d+")


class EarlierCode(Code):
    """With what Python puts into dataclasses and enums, the bytecode of lambdas on one line, and no second names."""

    def _entries(self, value: Definition, module: str) -> dict[str, object]:
        self.depends_on_python |= isinstance(value, enum.EnumType)
        return self._counted(value, module)

    def _parts(self, value: object) -> Parts | None:
        return plain_parts(value)

    def _met_again(self, name: str, value: object) -> Iterator[Piece]:
        yield from ()

    def _source(self, code: types.CodeType) -> tuple[FunctionNode | None, str]:
        return super()._source(code) if len(functions_at(code)[0]) == 1 else (None, "")


def was_stored_as(root: Definition, stored: Mapping[str, str], *, same_python: bool) -> bool:
    """Where another Python would have given this code another digest, only the stored text is left to go by."""
    code = EarlierCode(root)
    if code.digest == stored["digest"]:
        return True
    return code.depends_on_python and not same_python and _read_alike(code.text, stored["text"])


def _read_alike(one: str, other: str) -> bool:
    """Whether two texts have the same written functions and lists, and the same value wherever both have a name."""
    ours, theirs = _named_texts(one), _named_texts(other)
    shared_names = dict(ours).keys() & dict(theirs).keys()
    has_other_values = any(name in shared_names or LIST_ITEM.fullmatch(name) for name, _ in ours ^ theirs)
    return _functions(ours) == _functions(theirs) and not has_other_values


def _functions(pieces: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Each with its name, but for a dataclass's default factory, which Python's versions name differently."""
    return {("" if "_dflt_" in name else name, text) for name, text in pieces if "def " in text or "lambda" in text}


def _named_texts(text: str) -> set[tuple[str, str]]:
    """The name and the text of each piece in a `Code.text`."""
    parts = re.split(r"^# (\S*)\n", text, flags=re.MULTILINE)
    return set(zip(parts[1::2], map(str.strip, parts[2::2]), strict=True))
