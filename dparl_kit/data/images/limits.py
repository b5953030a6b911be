"""How large a picture may be, and how many large ones are in memory at a time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from PIL import Image, PngImagePlugin

MAX_PIXELS = 2**28  # 268 million, in one picture and in all threads together; phones make up to 200 million
MAX_PNG_METADATA = 2**25  # bytes in a colour profile or a block of text


# Pillow allocates a picture in blocks. glibc keeps freed ones of up to 32 MiB for the thread that used them, so each
# thread would go on holding its largest picture. Larger blocks go back to the system.
Image.core.set_block_size(max(Image.core.get_block_size(), 2**28))


class _PixelBudget:
    def __init__(self) -> None:
        self.taken = 0
        self.changed = threading.Condition()


_budget = _PixelBudget()
_changing_pillow = threading.RLock()


@contextmanager
def room_for(pixels: int) -> Iterator[None]:
    """Refuse a picture that is too large, and wait until the other threads' pictures leave room for this one."""
    if pixels > MAX_PIXELS:
        raise _too_large()
    with _budget.changed:
        _budget.changed.wait_for(lambda: _budget.taken + pixels <= MAX_PIXELS)
        _budget.taken += pixels
    try:
        yield
    finally:
        with _budget.changed:
            _budget.taken -= pixels
            _budget.changed.notify_all()


def in_place_of_pillows[T](read: Callable[[], T]) -> T:
    """Call `read` under these limits, where Pillow's own are lower.

    Pillow's are globals that the user's other code may rely on. So they change only while a header is read, or a file
    that has run into them.
    """
    try:
        return read()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        pass
    except ValueError as error:
        if "MAX_TEXT_CHUNK" not in str(error):
            raise
    with raising_pillows():
        return read()


@contextmanager
def raising_pillows() -> Iterator[None]:
    with _changing_pillow:
        before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS
        PngImagePlugin.MAX_TEXT_CHUNK = MAX_PNG_METADATA
        try:
            yield
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise _too_large() from error
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = before


def _too_large() -> ValueError:
    return ValueError(f"more pixels than the limit of {MAX_PIXELS:,}; scale it down")
