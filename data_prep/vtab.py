"""The continual version of VTAB (not VTAB-1k), for protocol=closed: 1,796 training and 8,619 test images.

FOLDER is, or holds, vtab-cil/ or vtab/, with {train,test}/<class>/. Each stage of 10 classes is one source
(RESISC45, DTD, Pets, EuroSAT, Flowers), so do not shuffle the classes.
"""

from pathlib import Path

from layouts import find, read_class_folders
from manifests import arguments, check_counts, run, stage_sizes, write_manifest

SOURCE = "the VTAB link in the README of https://github.com/sun-hailong/LAMDA-PILOT"
COUNTS = {"train": (1_796, 50), "test": (8_619, 50)}


def prepare(folder: Path, stages: int) -> None:
    rows = read_class_folders(folder, find(folder, "vtab-cil/vtab/train", "vtab/train", "train").parent)
    check_counts(rows, COUNTS, closed=True)
    write_manifest(folder, rows, stage_sizes(stages, 10, 10))


if __name__ == "__main__":
    run(prepare, arguments(__doc__, [5]), SOURCE)
