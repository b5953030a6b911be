"""Describing a function, class or module as it now stands in memory, with all that it refers to."""

import ast
import dis
import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dparl_kit.code.generated import as_written, parts_as_written
from dparl_kit.code.syntax import FunctionNode, bytecode_digest, nested_code, short_hash, source_of, syntax_digest

KIT = __name__.partition(".")[0]
INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
DEEPEST = 24  # levels of objects within objects; a library's object may lead to all that is in memory
PLAIN = (bool, int, float, str, bytes, types.NoneType, tuple, list, dict, set, frozenset, np.ndarray)

Definition = types.FunctionType | type | types.ModuleType
Parts = Mapping[str, object] | Mapping[int, object]


class Piece(NamedTuple):
    name: str
    text: str  # as it was written, for people to read
    meaning: str  # without comments or layout


class Code:
    """A function, class or module, with all the user's own code and values that it refers to.

    Libraries, and other parts of the kit, count by name alone. The digest is the same under any version of Python.
    """

    def __init__(self, root: Definition) -> None:
        self.root = root
        self.home = _module_of(root)
        self.kit_modules: set[str] = set()  # those that it refers to
        self.depends_on_python = False  # where a function's source is lost, its bytecode stands in
        self._seen: dict[int, tuple[str, object]] = {}
        self.pieces = list(self._describe("", root))

    @property
    def digest(self) -> str:
        return short_hash([(piece.name, piece.meaning) for piece in self.pieces])

    @property
    def text(self) -> str:
        return "\n".join(f"# {piece.name}\n{piece.text}" for piece in self.pieces)

    def _describe(self, name: str, value: object) -> Iterator[Piece]:
        if isinstance(value, Definition):
            yield from self._definition(name, value)
        elif hasattr(type(value), "to_numpy"):
            yield from self._describe(name, value.to_numpy())  # type: ignore[attr-defined]
        elif hasattr(type(value), "__array__") and not np.isscalar(value):
            yield Piece(name, "", _hash_array(value))
        elif isinstance(value, set | frozenset):
            yield _value(name, sorted(map(repr, value)))
        elif (parts := self._parts(value)) is None:
            yield _value(name, value)
        elif not self._is_new(name, value):
            yield from self._met_again(name, value)
        elif name.count(".") < DEEPEST:
            for key, part in parts.items():
                yield from self._describe(f"{name}.{key}", part)

    def _definition(self, name: str, value: Definition) -> Iterator[Piece]:
        module = _module_of(value)
        if _is_kit(module):
            self.kit_modules.add(module)
        if not self._is_own(module) or not self._is_new(name, value):
            yield Piece(name, value.__name__, _name_of(value))
            if isinstance(value, types.FunctionType) and hasattr(value, "__wrapped__"):
                yield from self._describe(name, value.__wrapped__)
            return
        if isinstance(value, types.FunctionType):
            node, text = self._source(value.__code__)
            self.depends_on_python |= node is None
            yield Piece(name, text, bytecode_digest(value.__code__) if node is None else syntax_digest(node))
            parts = _bound_values(value, node)
            if not _is_kit(module):  # the kit's modules are described whole
                parts |= _globals_read(value, node)
        else:
            parts = self._entries(value, module) | {"bases": list(getattr(value, "__bases__", ()))}
        for key in sorted(parts):
            yield from self._describe(key, parts[key])

    def _met_again(self, name: str, value: object) -> Iterator[Piece]:
        """A second name for an object says which one it stands for."""
        if not _is_kit(self.home):
            first_name = self._seen[id(value)][0]
            yield Piece(name, first_name, first_name)

    def _source(self, code: types.CodeType) -> tuple[FunctionNode | None, str]:
        return source_of(code)

    def _parts(self, value: object) -> Parts | None:
        return parts_as_written(value) or plain_parts(value)

    def _entries(self, value: Definition, module: str) -> dict[str, object]:
        entries = self._counted(value, module)
        return entries if _is_kit(module) else as_written(value, entries)

    def _counted(self, value: Definition, module: str) -> dict[str, object]:
        return {key: item for key, item in vars(value).items() if self._counts(key, item, module)}

    def _is_own(self, module: str) -> bool:
        if _is_kit(module):
            return module == self.home
        return module.partition(".")[0] == self.home.partition(".")[0] or not _is_library(module)

    def _is_new(self, name: str, value: object) -> bool:
        new = id(value) not in self._seen
        self._seen.setdefault(id(value), (name, value))  # held, so that no other object gets its id
        return new or isinstance(value, tuple)

    def _counts(self, key: str, item: object, module: str) -> bool:
        """Whether an entry of a class or module is code or a constant, and not Python's bookkeeping or a cache."""
        if key.startswith("__"):
            if not isinstance(item, types.FunctionType) or key.startswith("__annotate"):
                return False
            owner = _module_of(item)
            is_generated = owner.startswith("namedtuple") or (owner == module and item.__code__.co_filename[0] == "<")
            return self._is_own(owner) and not (is_generated and _is_kit(module))
        if not _is_kit(module):
            return key != "_abc_impl"
        if isinstance(item, PLAIN):
            return not key.startswith("_")
        is_code = isinstance(item, Definition | property | functools.cached_property | functools.partial)
        is_stand_in = not _is_library(type(item).__module__) or type(item).__module__ == "unittest.mock"
        return is_code or hasattr(item, "__wrapped__") or (is_stand_in and not _is_kit(type(item).__module__))


def digest_of(root: Definition) -> str:
    return Code(root).digest


def plain_parts(value: object) -> Parts | None:
    """What a container, a wrapper or an object consists of. `None` for a simple value."""
    match value:
        case dict():
            return value
        case list() | tuple():
            return dict(enumerate(value))
        case property():
            return {"get": value.fget}
        case functools.cached_property():
            return {"get": value.func}
        case functools.partial():
            return {"function": value.func, "arguments": [value.args, value.keywords]}
        case types.MethodType():
            return {"function": value.__func__, "self": value.__self__}
    if hasattr(value, "__wrapped__"):
        return {"function": value.__wrapped__}
    if hasattr(value, "__dict__") and not isinstance(value, PLAIN):
        return {"type": type(value), **vars(value)}
    return None


def _bound_values(function: types.FunctionType, node: FunctionNode | None) -> dict[str, object]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    filled = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    return _without_logs(filled, node) | {"defaults": [function.__defaults__ or (), function.__kwdefaults__ or {}]}


def _globals_read(function: types.FunctionType, node: FunctionNode | None) -> dict[str, object]:
    steps = (step for code in nested_code(function.__code__) for step in dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & function.__globals__.keys()
    return _without_logs({name: function.__globals__[name] for name in names}, node)


def _without_logs(values: dict[str, object], function: FunctionNode | None) -> dict[str, object]:
    """Leave out what the function itself writes to, such as a list of losses: it is a result, and not a cause."""
    written, keys_read = set(), set()
    for node in ast.walk(function) if function else ():
        match node:
            case ast.Global(names) | ast.Nonlocal(names):
                written.update(names)
            case ast.Expr(ast.Call(ast.Attribute(target))) | ast.Subscript(target, ctx=ast.Store()):
                written.add(ast.unparse(target).partition("[")[0])
            case ast.Subscript(ast.Name(name), ast.Constant(key)):
                keys_read.add((name, key))
    kept = dict(values)
    for name in written & values.keys():
        value = values[name]
        if isinstance(value, dict):  # it may hold options beside what is written
            kept[name] = {k: item for k, item in value.items() if (name, k) in keys_read and not isinstance(item, list)}
        elif not isinstance(value, Definition) and _is_library(type(value).__module__):
            del kept[name]
    return kept


def _module_of(value: Definition) -> str:
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__", "")  # not `__module__`, which a decorator copies
    return value.__name__ if isinstance(value, types.ModuleType) else value.__module__


def _name_of(value: Definition) -> str:
    """A library's inner names may change with its version, so only the kit's methods are named with their class."""
    is_kit_function = isinstance(value, types.FunctionType) and _is_kit(_module_of(value))
    return value.__qualname__ if is_kit_function else value.__name__


def _is_kit(module: str) -> bool:
    return module.partition(".")[0] == KIT


def _is_library(module: str) -> bool:
    if module == "__main__":
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.startswith(INSTALLED) or module.partition(".")[0] in {"torch", "numpy", *sys.stdlib_module_names}


def _value(name: str, value: object) -> Piece:
    text = repr(value).partition(" at 0x")[0]
    return Piece(name, text, text)


def _hash_array(array: object) -> str:
    values = np.asarray(array.detach().cpu().double() if hasattr(array, "detach") else array)
    return short_hash(
        [values.shape, values.tolist() if values.dtype == object else hashlib.sha256(values.tobytes()).digest()]
    )
