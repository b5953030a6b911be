"""Open-world continual image retrieval: DPaRL and the systems it is compared with."""

import ast
from importlib import import_module
from pathlib import Path

__version__ = "0.6.1"

# The stub lists the public names. Each is imported on first use, so that `import dparl_kit` loads neither torch nor
# anything that a cluster may lack.
_stub = ast.parse(Path(__file__).with_suffix(".pyi").read_text(encoding="utf-8"))
_MODULES = {name.name: line.module for line in _stub.body if isinstance(line, ast.ImportFrom) for name in line.names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
