"""Writing files so that a kill or a full disk never leaves half of one."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dparl_kit.errors import UserError


def cache_root() -> Path:
    """Where decoded images and the demo set live: `$DPARL_CACHE`, or `dparl_kit` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dparl_kit"
    return Path(os.environ.get("DPARL_CACHE") or default).expanduser()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to. It becomes `path` by a rename once it is whole and on the disk."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}. What was saved before is kept.") from error
    finally:
        if scratch.exists():
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def require_space(folder: Path, size: int, advice: str) -> None:
    """Refuse work that needs `size` bytes in `folder`, which need not exist yet, where the disk lacks them."""
    folder = folder.absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if size > free:
        raise UserError(f"Not enough disk space in {folder}: {as_size(size)} needed, {as_size(free)} free. {advice}")


def as_size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
