"""iNaturalist 2018, Smooth-AP split: 325,846 training images of 5,690 species; 136,093 test images of 2,452 others.

FOLDER holds train_val2018/, with Inaturalist_train_set1.txt and Inaturalist_test_set1.txt beside it or in
Inat_dataset_splits/. Classes enter in a shuffled order, as in the paper, which gives no seed.
"""

import random
from pathlib import Path

from layouts import Row, class_of, find, read_list
from manifests import arguments, check_counts, run, stage_sizes, write_manifest

SOURCE = (
    "train_val2018.tar.gz (120 GB) from https://github.com/visipedia/inat_comp, and the two lists from the zip that "
    "the README of https://github.com/Andrew-Brown1/Smooth_AP links to."
)
COUNTS = {"train": (325_846, 5_690), "test": (136_093, 2_452)}
STAGES = {10: (569, 569), 100: (47, 57)}


def prepare(folder: Path, stages: int, seed: int) -> None:
    images = []
    for split in COUNTS:
        name = f"Inaturalist_{split}_set1.txt"
        paths = read_list(find(folder, f"Inat_dataset_splits/{name}", name), [str])
        images += [(path, class_of(path), split) for (path,) in paths]
    # Only `random()` is promised to give the same numbers in every version of Python; `shuffle` is not.
    draw = random.Random(seed).random
    shuffled = sorted(sorted({species for _, species, _ in images}), key=lambda _: draw())
    order = {species: index for index, species in enumerate(shuffled)}
    rows = [Row(path, species, split, order[species]) for path, species, split in images]
    check_counts(rows, COUNTS)
    write_manifest(folder, rows, stage_sizes(stages, *STAGES[stages]))


if __name__ == "__main__":
    parser = arguments(__doc__, list(STAGES))
    parser.add_argument("--seed", type=int, default=0, help="of the class order (default: 0)")
    run(prepare, parser, SOURCE)
