"""The errors that a user can mend. The command line prints them without a traceback."""

from collections.abc import Iterable


class UserError(ValueError):
    """A wrong setting, bad input or a lack of resources. The message names the cause."""


class RunBusyError(UserError):
    """Another process is training the same run."""


def listing(items: Iterable[object], limit: int = 20) -> str:
    """Items for a message, one a line; beyond `limit`, only their number."""
    lines = [f"  {item}" for item in items]
    if len(lines) > limit:
        lines[limit:] = [f"  ... and {len(lines) - limit:,} more"]
    return "\n".join(lines)
