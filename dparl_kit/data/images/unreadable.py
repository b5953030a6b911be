"""The errors for images that cannot be read, and working through many images so that all of those are found."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from dparl_kit.errors import UserError, listing

IN_MEMORY = "<image in memory>"
QUEUE = 256  # items handed to the threads at a time, which bounds memory


class UnreadableImage(UserError):
    """One image that cannot be read."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name = name
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}"


class UnreadableImages(UserError):
    """All the images of a list that cannot be read. `causes` is by path."""

    def __init__(self, causes: dict[str, str]) -> None:
        super().__init__(causes)
        self.causes = causes
        self.faults = [f"{path}: {cause}" for path, cause in causes.items()]

    def __str__(self) -> str:
        return f"{len(self.faults):,} file(s) cannot be read. Mend or remove them:\n{listing(self.faults, 1000)}"


def for_each[T](work: Callable[[T], None], items: Iterable[T]) -> dict[str, str]:
    """Do the `work` in threads, and return the cause for each file that it could not read.

    A picture in memory has no name by which to list it, so the first one that fails is raised.
    """

    def attempt(item: T) -> dict[str, str]:
        try:
            work(item)
        except UnreadableImage as error:
            if error.name == IN_MEMORY:
                raise
            return {error.name: error.cause}
        return {}

    causes: dict[str, str] = {}
    remaining = iter(items)
    with ThreadPoolExecutor(min(32, os.cpu_count() or 1)) as pool:
        while batch := list(islice(remaining, QUEUE)):
            for cause in pool.map(attempt, batch):
                causes |= cause
    return causes
