"""DomainNet (cleaned) in 5 stages of 69 classes, for protocol=closed: 289,082 training and 124,993 test images.

FOLDER holds <domain>/, <domain>_train.txt and <domain>_test.txt for clipart, infograph, painting, real and sketch.
As in CODA-Prompt, these five are pooled and quickdraw is left out.
"""

from pathlib import Path

from layouts import Row, class_of, find, read_list
from manifests import arguments, check_counts, run, stage_sizes, write_manifest

from dparl_kit.errors import UserError

SOURCE = "the cleaned version, with its lists, from https://ai.bu.edu/M3SDA"
DOMAINS = {
    "clipart": (33_525, 14_604),
    "infograph": (36_023, 15_582),
    "painting": (50_416, 21_850),
    "real": (120_906, 52_041),
    "sketch": (48_212, 20_916),
}
COUNTS = {"train": (289_082, 345), "test": (124_993, 345)}


def prepare(folder: Path, stages: int) -> None:
    rows = []
    for domain, sizes in DOMAINS.items():
        for split, size in zip(COUNTS, sizes, strict=True):
            file = find(folder, f"{domain}_{split}.txt")
            images = read_list(file, [str, int])
            if len(images) != size:
                raise UserError(f"{file} lists {len(images):,} images, but the cleaned version has {size:,}.")
            # The lists give the class order, which is not that of the sorted folders.
            rows += [Row(path, class_of(path), split, number) for path, number in images]
    check_counts(rows, COUNTS, closed=True)
    write_manifest(folder, rows, stage_sizes(stages, 69, 69))


if __name__ == "__main__":
    run(prepare, arguments(__doc__, [5]), SOURCE)
