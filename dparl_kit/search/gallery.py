"""A catalogue's embeddings, kept with the model that made them, and searched by photo."""

import os
import textwrap
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path

import numpy as np
import pandas as pd

from dparl_kit.data.files import absolute, as_path, missing_files
from dparl_kit.data.items import flatten
from dparl_kit.data.spreadsheets import TABLE_SUFFIXES
from dparl_kit.data.table import Data, list_photos
from dparl_kit.errors import UserError, listing
from dparl_kit.results.loading import Model
from dparl_kit.search.additions import embed_files, list_additions
from dparl_kit.search.contents import Contents
from dparl_kit.search.evaluation import Evaluation, answer_photos, evaluate_answers, list_labelled
from dparl_kit.search.gallery_file import gallery_path, read_gallery, write_gallery, writing
from dparl_kit.search.handover import copy_model
from dparl_kit.search.index import RECALL_K, Index, import_faiss
from dparl_kit.search.merge import Base, describe_merge, merge
from dparl_kit.search.model_record import File, ModelOrRun, ModelRecord, as_model
from dparl_kit.search.ranking import Where, best_products, hits_table, product_numbers, rows_where
from dparl_kit.search.threshold import NO_THRESHOLD, Rate, Threshold, calibrate_threshold
from dparl_kit.training.progress import Reporter, Watcher

PACKED = "catalogue.gallery"  # the gallery's file in a folder that `pack` wrote


class Gallery:
    """Get one from `Gallery.build` or `Gallery.load`. Its methods change it in place, wholly or not at all."""

    def __init__(self, contents: Contents, model: Model | None, device: str = "auto") -> None:
        self._contents = contents
        self._model = model
        self._why_no_model = ""
        self._device = device  # for a model that the gallery loads by itself
        self._bases: dict[Path, Base] = {}  # for each file that it was loaded from or saved to

    @classmethod
    def build(
        cls,
        model: ModelOrRun,
        images: Data,
        labels: object = None,
        *,
        approximate: bool = False,
        skip_unreadable: bool = False,
        progress: Watcher | bool = True,
    ) -> "Gallery":
        """Embed images, given as for `add`. `approximate` trades a little recall for speed on millions of them."""
        if approximate:
            import_faiss()  # its absence shows before the long work
        model = as_model(model)
        gallery = cls(Contents.empty(ModelRecord.of(model), approximate), model)
        return gallery.add(images, labels, skip_unreadable=skip_unreadable, progress=progress)

    @classmethod
    def load(
        cls,
        path: File,
        model: ModelOrRun | None = None,
        *,
        device: str = "auto",
        weights: File | None = None,
        generator_weights: Iterable[File] | None = None,
    ) -> "Gallery":
        """Open a saved gallery with the model that made it. `model` says where that is, if it has moved alone.

        `weights` is a local file of the frozen weights. A gallery whose model is gone still opens. It cannot search
        or add until `reembed` gives it another.
        """
        path = gallery_path(path)
        contents, revision = read_gallery(path)
        contents = replace(contents, model=contents.model.with_files(weights, generator_weights))
        gallery = cls(contents, None, device)
        gallery._bases[path.resolve()] = Base.of(contents, revision)
        if model is None:
            gallery._look_for_model()
        else:
            gallery._model = contents.model.load(model, device)
            gallery._contents = replace(contents, model=ModelRecord.of(gallery._model))
        return gallery

    def save(self, path: File, *, overwrite: bool = False, progress: Watcher | bool = True) -> None:
        """Write one file. What was added, removed or set in a gallery that is there is kept, and joins this one too.

        `overwrite` replaces that gallery instead. Any other file is refused.
        """
        path = gallery_path(path)
        with writing(path) as revision:
            base = self._bases.get(path.resolve())
            changed_on_disk = revision is not None and (base is None or base.revision != revision)
            contents = self._contents
            if changed_on_disk and not overwrite:
                contents = self._merged_with(path, base, progress)
            self._bases[path.resolve()] = Base.of(contents, write_gallery(path, contents))
        self._contents = contents
        if self._model is None or self._model.identity != contents.model.identity:
            self._look_for_model()

    def pack(self, folder: File) -> Path:
        """Write the gallery, its run and the frozen weights into a new folder, which works offline wherever it goes.

        It returns the gallery's file in that folder. The photos are not copied.
        """
        folder, model = as_path(folder), self.model
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise UserError(f"{folder} exists and is not an empty folder. Pack into a new one.")
        contents = replace(self._contents, model=copy_model(model, folder))
        Gallery(contents, model).save(folder / PACKED, progress=False)
        return folder / PACKED

    def search(self, images: Data, k: int = 5, *, where: Where | None = None) -> pd.DataFrame:
        """A row for each of the `k` nearest images to each query. Queries are paths, folders, tables or pictures.

        The columns are `query` (its path, or else `#` and its position), `rank` (from 1), `path`, `label`,
        `similarity` (the cosine), `match` (whether that reaches the threshold; missing where there is none), and the
        other columns of the catalogue's table. `where={"brand": "Arla"}` searches only the images with those values.
        """
        return self._find(images, k, where, one_per_label=False)

    def identify(self, photos: Data, k: int = 5, *, where: Where | None = None) -> pd.DataFrame:
        """As `search`, but with a row for each of the `k` best labels: that of its nearest image."""
        return self._find(photos, k, where, one_per_label=True)

    def evaluate(self, photos: Data, labels: object = None, *, progress: Watcher | bool = True) -> Evaluation:
        """How often `identify` has a labelled photo's product first (`top_1`) or among five (`top_5`), in percent.

        Each has a 95% interval, and `worst` lists the products that fail most. Photos that the model was `trained_on`
        and those of products that are `not_stocked` are only counted. One that is `in_gallery` cannot find itself.
        """
        return evaluate_answers(*self._answer(photos, labels, progress))

    def add(
        self, images: Data, labels: object = None, *, skip_unreadable: bool = False, progress: Watcher | bool = True
    ) -> "Gallery":
        """Embed more folders, tables, files or pictures. A path that is here already is replaced.

        `labels` is one for all or one for each image. Without it, subfolders and tables give the labels, and for
        nested folders, `"leaf"` or `"top"` says which level does.
        """
        model = self.model
        with closing(Reporter(progress)) as report:
            new, folders = list_additions(self._contents, images, labels, model.config.labels, report)
            vectors, skipped = embed_files(model, new.path.tolist(), report, skip_unreadable)
        contents = self._contents.with_images(new[~new.path.isin(skipped)], vectors)
        self._contents = replace(contents, folders=contents.folders | folders)
        return self

    def remove(self, images: Data) -> "Gallery":
        """Take out files, a table's files, and all that is below folders, whether or not they are still on disk."""
        paths = self._contents.images.path
        named = pd.Series(_paths_in(images), dtype=object)
        sources = self._contents.images.get("cut_from", paths)  # the photos that boxes were cut from
        gone = paths.isin(named) | sources.isin(named)
        unknown = []
        for folder in named[~named.isin(paths) & ~named.isin(sources)]:
            start = folder.rstrip(os.sep) + os.sep
            below = paths.str.startswith(start) | sources.str.startswith(start)
            gone |= below
            if not below.any():
                unknown.append(folder)
        if unknown:
            raise UserError(f"These are not in the gallery, so nothing was removed:\n{listing(unknown)}")
        still_on_disk = set(paths[gone]).difference(missing_files(paths[gone]))  # a deleted photo leaves no trace
        self._contents = replace(self._contents.without(gone), removed=self._contents.removed | still_on_disk)
        return self

    def reembed(
        self, model: ModelOrRun, *, skip_unreadable: bool = False, progress: Watcher | bool = True
    ) -> "Gallery":
        """Embed every image again with another model, which the gallery then belongs to.

        Similarities differ between models, so the threshold goes, unless it was meant for this very one.
        """
        model = as_model(model)
        old = self._contents
        with closing(Reporter(progress)) as report:
            vectors, skipped = embed_files(model, old.images.path.tolist(), report, skip_unreadable)
        contents = replace(
            Contents.empty(ModelRecord.of(model), old.approximate),
            threshold=old.threshold,
            folders=old.folders,
            removed=old.removed,
        ).with_images(old.images[~old.images.path.isin(skipped)], vectors)
        if old.threshold.model != model.identity:
            was = "" if old.threshold.value is None else f" It was {old.threshold.value:.3f} for another model."
            contents = replace(contents, threshold=Threshold(None, NO_THRESHOLD + was, model.identity))
        self._contents = contents
        self._model = model
        return self

    def calibrate(
        self, test: Data | None = None, labels: object = None, *, progress: Watcher | bool = True
    ) -> "Gallery":
        """Set the threshold from `test`: labelled photos like those to be searched, by default the run's held-out ones.

        Half of them choose it, and the others give `threshold_rates`.
        """
        answers, _ = self._answer(_held_out_photos(self.model) if test is None else test, labels, progress)
        threshold = calibrate_threshold(answers, self._contents.model.identity, len(self))
        self._contents = replace(self._contents, threshold=threshold)
        return self

    @property
    def threshold(self) -> float | None:
        """The similarity that a `match` must reach. It can be set, and is saved."""
        return self._contents.threshold.value

    @threshold.setter
    def threshold(self, value: float | None) -> None:
        if value is not None:
            if not (isinstance(value, Real) and -1 <= value <= 1):
                raise UserError(f"A threshold is a similarity from -1 to 1, not {value!r}.")
            value = float(value)
        threshold = Threshold(value, f"The threshold was set to {value}.", self._contents.model.identity, chosen=True)
        self._contents = replace(self._contents, threshold=threshold)

    @property
    def threshold_note(self) -> str:
        """How well the threshold does, or why there is none."""
        return self._contents.threshold.note_for(self._contents.model.identity, len(self))

    @property
    def threshold_rates(self) -> dict[str, Rate]:
        """Those of `right_passed`, `wrong_stopped` and `unstocked_stopped` that `calibrate` could measure."""
        return self._contents.threshold.rates_for(self._contents.model.identity, len(self))

    @property
    def model(self) -> Model:
        if self._model is None:
            raise UserError(self._why_no_model)
        return self._model

    @property
    def images(self) -> pd.DataFrame:
        """`path`, `label` and the other columns of the catalogue's table, in the order of `vectors`."""
        return self._contents.images.drop(columns="label_given").astype(str)

    @property
    def vectors(self) -> np.ndarray:
        view = self._contents.index.vectors.view()
        view.flags.writeable = False
        return view

    @property
    def recall(self) -> float:
        """The percentage of the true ten nearest images that a search finds. An exact search finds them all."""
        cells = self._contents.index.cells
        return cells.recall if cells else 100.0

    def __len__(self) -> int:
        return len(self._contents.images)

    def __repr__(self) -> str:
        labels = set(self._contents.images.label.unique()) - {""}
        search = "Search is exact."
        if self._model is None:
            search = self._why_no_model
        elif cells := self._contents.index.cells:
            search = (
                f"Search is approximate: it looks into {cells.probes:,} of {len(cells.centres):,} cells, and found "
                f"{cells.recall:.1f}% of the true {RECALL_K} nearest for a sample of the gallery's images."
            )
        return (
            f"Gallery of {len(self):,} images with {len(labels):,} labels, embedded by {self._contents.model}.\n"
            f"{search}\n{textwrap.fill(self.threshold_note, 100)}"
        )

    def _find(self, photos: Data, k: int, where: Where | None, one_per_label: bool) -> pd.DataFrame:
        if isinstance(k, bool) or not isinstance(k, Integral) or k < 1:
            raise UserError(f"k must be a whole number of 1 or more, not {k!r}.")
        images, index = self._contents.images, self._index()
        if where is not None:
            kept = rows_where(self.images, where)
            images, index = images.take(kept), Index(index.vectors[kept])
        queries = list_photos(photos)
        if not queries:
            raise UserError("There is no photo to search with.")
        vectors = self.model.embed(queries)
        if one_per_label:
            ranking = best_products(index, vectors, product_numbers(images.label), int(k))
        else:
            ranking = index.search(vectors, int(k))
        return hits_table(queries, images, ranking, self.threshold)

    def _answer(self, photos: Data, labels: object, progress: Watcher | bool) -> tuple[pd.DataFrame, int]:
        """The answers to labelled photos, and how many were left out because the model was trained on them."""
        index = self._index()
        with closing(Reporter(progress)) as report:
            table = list_labelled(photos, labels, self._contents.images, self.model, report)
            answers = answer_photos(table, self._contents.images, index, self.model, report)
        return answers, len(table) - len(answers)

    def _index(self) -> Index:
        if not len(self):
            raise UserError("The gallery is empty. Add images before searching.")
        self._contents.index.device = self.model.network.device
        return self._contents.index

    def _look_for_model(self) -> None:
        record = self._contents.model
        try:
            self._model = record.load(device=self._device)
        except UserError as cause:
            self._model = None
            self._why_no_model = (
                f"The gallery's model, {record}, cannot be loaded. {cause}\nLoad the gallery with model=<its run's "
                "folder> or weights=<the backbone's file>, have it packed where it works (dparl gallery pack), or "
                "give it another model with reembed (dparl gallery reembed)."
            )

    def _merged_with(self, path: Path, base: Base | None, progress: Watcher | bool) -> Contents:
        with closing(Reporter(progress)) as report:

            def embed(record: ModelRecord, paths: list[str]) -> np.ndarray:
                is_ours = record.identity == self._contents.model.identity
                model = self.model if is_ours else record.load(device=self._device)
                return embed_files(model, paths, report)[0]

            try:
                saved, _ = read_gallery(path)
                merged = merge(self._contents, saved, base, embed)
            except UserError as cause:
                raise UserError(
                    f"This gallery cannot be merged with the one in {path}, so neither was changed. {cause}\n"
                    "Save under another name, or replace that file with overwrite=True."
                ) from cause
            if sentences := describe_merge(self._contents, saved, merged):
                report.say(f"Merged with the gallery in {path.name}. {' '.join(sentences)}")
        return merged


def _held_out_photos(model: Model) -> pd.DataFrame:
    held_out = model.run.held_out if model.run else pd.DataFrame(columns=["path"])
    at_hand = held_out[~held_out.path.isin(missing_files(held_out.path.tolist()))]
    if at_hand.empty:
        raise UserError("The model has no held-out photos at hand. Calibrate with a folder or table of labelled ones.")
    return at_hand[["path", "label", "split"]]


def _paths_in(images: Data) -> list[str]:
    """The paths that were named, with tables opened and folders not: a folder's files may have been deleted."""
    paths = []
    for item, _ in flatten(images):
        is_table = isinstance(item, pd.DataFrame) or str(item).lower().endswith(TABLE_SUFFIXES)
        for path in list_photos(item) if is_table else [item]:
            if not isinstance(path, str | os.PathLike):
                raise UserError(f"Images are removed by their paths, and {path!r:.60} is not a path.")
            paths.append(absolute(path))
    return paths
