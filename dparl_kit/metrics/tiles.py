"""The matrix of cosine similarities, one tile at a time: whole, it takes 69 GiB for 136,000 images."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

ALIGNMENT = 64
TILE_SIDES = {"cpu": 2048, "accelerator": 4096}


def tile_side(device: torch.device) -> int:
    return TILE_SIDES["cpu" if device.type == "cpu" else "accelerator"]


def spans(positions: range, longest: int) -> list[slice]:
    """Consecutive slices that cover `positions`. All are of one length but the last, which may be shorter."""
    if not positions:
        return []
    if longest > ALIGNMENT:
        longest -= longest % ALIGNMENT
    length = math.ceil(len(positions) / math.ceil(len(positions) / longest))
    length = min(_aligned(length), longest)
    return [slice(start, min(start + length, positions.stop)) for start in positions[::length]]


def tiles(queries: Tensor, gallery: Tensor, columns: list[slice], skip: int = 0) -> Iterator[tuple[slice, Tensor]]:
    """Each of `columns` with the similarities of `queries` to that part of the gallery.

    Where the queries are the gallery's own `columns[i]`, `skip=i` leaves out the tiles below the diagonal.
    """
    # Libraries pick their kernel, and so their rounding, by shape. One padded shape keeps equal images exactly tied.
    width = _aligned(columns[0].stop - columns[0].start)
    padded = _padded(queries, width if skip else _aligned(len(queries)))
    for span in columns[skip:]:
        yield span, _product(padded, _padded(gallery[span], width))[: len(queries), : span.stop - span.start]


def _aligned(length: int) -> int:
    return math.ceil(length / ALIGNMENT) * ALIGNMENT


def _padded(rows: Tensor, length: int) -> Tensor:
    return rows if len(rows) == length else functional.pad(rows, (0, 0, 0, length - len(rows)))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` in full float32, even where the caller trains under autocast or with TensorFloat-32."""
    on_cpu = left.device.type == "cpu"
    settings = torch.backends.mkldnn.matmul if on_cpu else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    precision = settings.fp32_precision
    if reduced := precision in ("tf32", "bf16"):
        settings.fp32_precision = "ieee"
    try:
        with torch.autocast(left.device.type, enabled=False):
            if on_cpu and _has_onednn():
                return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
            return left @ right.T
    finally:
        if reduced:
            settings.fp32_precision = precision


def _has_onednn() -> bool:
    """On x86, `@` goes to MKL, which is much slower than oneDNN on AMD's processors."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX") and hasattr(torch.ops.mkldnn, "_linear_pointwise")
