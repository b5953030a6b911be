"""CUB-200-2011: classes 1-100 train (5,864 images) and 101-200 test (5,924). It is not in the paper.

FOLDER is, or holds, CUB_200_2011/, with images/, images.txt, image_class_labels.txt and classes.txt.
train_test_split.txt is for classification, and is not used.
"""

from pathlib import Path

from layouts import Row, find, prefix, read_list, reading
from manifests import arguments, check_counts, run, stage_sizes, write_manifest

SOURCE = "https://data.caltech.edu/records/65de6-vp158"
COUNTS = {"train": (5_864, 100), "test": (5_924, 100)}


def prepare(folder: Path, stages: int) -> None:
    root = find(folder, "CUB_200_2011", ".")
    paths = read_list(find(root, "images.txt"), [int, str])
    classes = dict(read_list(find(root, "image_class_labels.txt"), [int, int]))
    names = dict(read_list(find(root, "classes.txt"), [int, str]))
    start = prefix(folder, find(root, "images"))
    with reading(root / "image_class_labels.txt", KeyError):
        images = [(path, classes[image]) for image, path in paths]
    with reading(root / "classes.txt", KeyError):
        rows = [Row(start + path, names[n], "train" if n <= 100 else "test", n) for path, n in images]
    check_counts(rows, COUNTS)
    write_manifest(folder, rows, stage_sizes(stages, 10, 10))


if __name__ == "__main__":
    run(prepare, arguments(__doc__, [10]), SOURCE)
