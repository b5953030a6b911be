"""Stanford Online Products: 59,551 training images of 11,318 products, and 60,502 test images of 11,316 others.

FOLDER is, or holds, Stanford_Online_Products/, with Ebay_train.txt, Ebay_test.txt and folders such as bicycle_final/.
The lists may be in Info_Files/ and the folders in images/.
"""

from pathlib import Path

from layouts import Row, find, prefix, read_list
from manifests import arguments, check_counts, run, stage_sizes, write_manifest

SOURCE = "https://cvgl.stanford.edu/projects/lifted_struct"
COUNTS = {"train": (59_551, 11_318), "test": (60_502, 11_316)}
STAGES = {10: (1_139, 1_131), 100: (131, 113)}


def prepare(folder: Path, stages: int) -> None:
    root = find(folder, "Stanford_Online_Products", ".")
    lists = {split: find(root, f"Ebay_{split}.txt", f"Info_Files/Ebay_{split}.txt") for split in COUNTS}
    start = prefix(folder, find(root, "bicycle_final", "images/bicycle_final").parent)
    rows = [
        Row(start + path, str(product), split, product)
        for split, file in lists.items()
        for _, product, _, path in read_list(file, [int, int, int, str], skip=1)
    ]
    check_counts(rows, COUNTS)
    write_manifest(folder, rows, stage_sizes(stages, *STAGES[stages]))


if __name__ == "__main__":
    run(prepare, arguments(__doc__, list(STAGES)), SOURCE)
