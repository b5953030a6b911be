"""DeepFashion In-Shop: 25,882 training images of 3,997 items; 14,218 queries and 12,612 gallery images of 3,985 others.

FOLDER holds Eval/list_eval_partition.txt and Img/img/, or the list beside img/.
"""

from pathlib import Path

from layouts import Row, find, prefix, read_list
from manifests import arguments, check_counts, run, stage_sizes, write_manifest

SOURCE = "https://mmlab.ie.cuhk.edu.hk/projects/DeepFashion/InShopRetrieval.html (non-commercial research only)"
COUNTS = {"train": (25_882, 3_997), "query": (14_218, 3_985), "gallery": (12_612, 3_985)}
STAGES = {10: (397, 400), 100: (37, 40)}


def item_number(item: str) -> int:
    return int(item.removeprefix("id_"))


def prepare(folder: Path, stages: int) -> None:
    partition = find(folder, "Eval/list_eval_partition.txt", "list_eval_partition.txt")
    start = prefix(folder, find(folder, "Img/img", "img").parent)
    # The label is the item, not its folder: 99 items lie in several categories.
    rows = [
        Row(start + path, f"id_{item:08}", split, item)
        for path, item, split in read_list(partition, [str, item_number, str], skip=2)
    ]
    check_counts(rows, COUNTS)
    write_manifest(folder, rows, stage_sizes(stages, *STAGES[stages]))


if __name__ == "__main__":
    run(prepare, arguments(__doc__, list(STAGES)), SOURCE)
