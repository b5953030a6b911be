"""ImageNet-R in 10 stages of 20 classes, for protocol=closed: 24,000 training and 6,000 test images.

FOLDER is, or holds, imagenet-r/, with a folder per WordNet id. CODA-Prompt's imagenet-r_train.yaml and
imagenet-r_test.yaml lie in either. A copy that is already split, imagenet-r/{train,test}/<class>/, needs no lists.
"""

import sys
from pathlib import Path

from layouts import Row, class_of, find, prefix, read_class_folders, reading
from manifests import arguments, check_counts, run, stage_sizes, write_manifest

SOURCE = (
    "the images from https://github.com/hendrycks/imagenet-r, and the two lists from dataloaders/splits/ in "
    "https://github.com/GT-RIPL/CODA-Prompt."
)
COUNTS = {"train": (24_000, 200), "test": (6_000, 200)}


def read_split(folder: Path, root: Path, split: str) -> list[Row]:
    import yaml

    file = find(folder, f"imagenet-r_{split}.yaml", f"imagenet-r/imagenet-r_{split}.yaml")
    start = prefix(folder, root)
    with reading(file, yaml.YAMLError, KeyError, TypeError, AttributeError):
        lists = yaml.load(file.read_bytes(), yaml.CSafeLoader)
        # The targets give the class order, which is not that of the sorted folders.
        return [
            Row(start + "/".join(path.split("/")[-2:]), class_of(path), split, int(target))
            for path, target in zip(lists["data"], lists["targets"], strict=True)
        ]


def prepare(folder: Path, stages: int) -> None:
    root = find(folder, "imagenet-r", ".")
    is_split = (root / "train").is_dir()
    if is_split:
        rows = read_class_folders(folder, root)
    else:
        rows = [row for split in COUNTS for row in read_split(folder, root, split)]
    check_counts(rows, COUNTS, closed=True)
    write_manifest(folder, rows, stage_sizes(stages, 20, 20))
    if is_split:
        print("Classes enter in folder order, and this split may not be CODA-Prompt's.", file=sys.stderr)


if __name__ == "__main__":
    run(prepare, arguments(__doc__, [10]), SOURCE)
