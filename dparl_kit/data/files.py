"""Questions about very many files, answered with one listing of each folder instead of a system call for each file."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator


def missing_files(paths: Iterable[str]) -> list[str]:
    """Those of the absolute `paths` that are not files, sorted."""
    unsure = (folder + name for folder, names, plain in _by_folder(paths) for name in names - plain)
    return sorted(path for path in unsure if not os.path.isfile(path))  # noqa: PTH113 (never raises, unlike pathlib)


def real_paths(paths: Iterable[str]) -> dict[str, str]:
    """From each file's path with links resolved, to the path as given. The files need not exist."""
    given = {}
    for folder, names, plain in _by_folder(paths):
        real = os.path.realpath(folder).rstrip(os.sep) + os.sep
        for name in names:
            given[real + name if name in plain else os.path.realpath(folder + name)] = folder + name
    return given


def _by_folder(paths: Iterable[str]) -> Iterator[tuple[str, set[str], set[str]]]:
    """Each folder, the names asked for in it, and the names that are known to be plain files."""
    asked = defaultdict(set)
    for path in paths:
        folder, separator, name = path.rpartition(os.sep)
        asked[folder + separator].add(name)
    for folder, names in asked.items():
        try:
            with os.scandir(folder) as entries:
                plain = {entry.name for entry in entries if entry.is_file(follow_symlinks=False)}
        except OSError:
            plain = set()
        yield folder, names, plain
