"""One MedMNIST set in 3 stages, for protocol=closed. The validation images are not used.

FOLDER holds one file such as bloodmnist.npz or bloodmnist_224.npz, or --archive names one elsewhere.
Its images are unpacked, without loss, into FOLDER/images/.
"""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from layouts import Row, reading
from manifests import arguments, check_counts, run, stage_sizes, write_manifest
from PIL import Image
from tqdm import tqdm

from dparl_kit.errors import UserError, listing

SOURCE = "https://doi.org/10.5281/zenodo.10519652"
# Classes, then training and test images. A second pair is for files before version 2.2.4, which keep blank images.
SETS = {
    "bloodmnist": (8, [(11_959, 3_421)]),
    "dermamnist": (7, [(7_007, 2_005)]),
    "organamnist": (11, [(34_561, 17_778), (34_581, 17_778)]),
    "organcmnist": (11, [(12_975, 8_216), (13_000, 8_268)]),
    "organsmnist": (11, [(13_932, 8_827), (13_940, 8_829)]),
    "pathmnist": (9, [(89_996, 7_180)]),
    "tissuemnist": (8, [(165_466, 47_280)]),
}


def only_archive(folder: Path) -> Path:
    found = sorted(folder.glob("[!.]*.npz"))
    if not found:
        raise UserError(f"{folder} holds no file such as bloodmnist.npz. Put one there, or name it with --archive.")
    if len(found) > 1:
        raise UserError(f"Give each set its own folder, and name its file with --archive:\n{listing(found)}")
    return found[0]


def read_array(archive: Path, key: str) -> np.ndarray:
    with (
        reading(archive, KeyError, EOFError, TypeError, zipfile.BadZipFile, zlib.error),
        archive.open("rb") as file,
        np.load(file, allow_pickle=False) as arrays,
    ):
        return arrays[key]


def unpack(folder: Path, archive: Path, split: str, rows: list[Row]) -> None:
    images = read_array(archive, f"{split}_images")
    if images.ndim < 3 or images.shape[3:] not in ((), (3,)) or images.dtype != np.uint8 or len(images) != len(rows):
        raise UserError(
            f"{split}_images in {archive} is {images.dtype} {images.shape}, not {len(rows):,} 8-bit images."
        )
    (folder / rows[0].path).parent.mkdir(parents=True, exist_ok=True)
    for row, image in zip(tqdm(rows, desc=f"Unpacking {split}", disable=None), images, strict=True):
        Image.fromarray(image).save(folder / row.path, compress_level=1)


def prepare(folder: Path, stages: int, archive: Path | None) -> None:
    archive = archive or only_archive(folder)
    name = archive.stem.partition("_")[0]
    if name not in SETS:
        raise UserError(f"{archive.name} is not one of the paper's sets: {', '.join(SETS)}.")
    classes, versions = SETS[name]
    splits = {
        split: [
            Row(f"images/{archive.stem}/{split}/{index:06}.png", str(label), split, label)
            for index, label in enumerate(read_array(archive, f"{split}_labels").ravel().tolist())
        ]
        for split in ("train", "test")
    }
    train, test = next((sizes for sizes in versions if sizes[0] == len(splits["train"])), versions[0])
    rows = splits["train"] + splits["test"]
    check_counts(rows, {"train": (train, classes), "test": (test, classes)}, closed=True)
    for split, part in splits.items():
        unpack(folder, archive, split, part)
    others = round(classes / stages)
    write_manifest(folder, rows, stage_sizes(stages, classes - others * (stages - 1), others))


if __name__ == "__main__":
    parser = arguments(__doc__, [3])
    parser.add_argument("--archive", type=Path, help="the .npz file, if it is not the only one in the folder")
    run(prepare, parser, SOURCE)
