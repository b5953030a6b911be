"""What the explorer knows of a stage: each query's neighbours, and how far down its first match lies."""

import numpy as np
import pandas as pd

from dparl_kit.data.table import query_and_gallery
from dparl_kit.metrics.histograms import pair_histograms
from dparl_kit.metrics.neighbours import nearest
from dparl_kit.metrics.retrieval import query_scores

NEIGHBOURS = 7
DEPTH = 1000  # how far down a ranking a match is looked for


class Stage:
    """One stage's embeddings. Every index is a row of `images`, and a match is an image of the query's class.

    `queries` has a row for each query that has a match: its `neighbours` and their `similarities`, best first, and
    the rank of its `first_match`, which is infinite beyond `DEPTH`.
    """

    def __init__(self, number: int, images: pd.DataFrame, embeddings: np.ndarray) -> None:
        self.name = f"After stage {number}" if number else "Before training"
        self.embeddings = embeddings
        self.labels = images.label.to_numpy()
        self.histograms = pair_histograms(embeddings, self.labels.tolist())

        queries, gallery = query_and_gallery(images)
        query_labels = self.labels[queries].tolist()
        if gallery is None:
            scores = query_scores(embeddings[queries], query_labels, ks=(DEPTH,))
            similarities, positions = nearest(embeddings[queries], k=NEIGHBOURS)
            neighbours = queries[positions.numpy()]
        else:
            gallery_labels = self.labels[gallery].tolist()
            scores = query_scores(embeddings[queries], query_labels, embeddings[gallery], gallery_labels, ks=(DEPTH,))
            similarities, positions = nearest(embeddings[queries], embeddings[gallery], k=NEIGHBOURS)
            neighbours = gallery[positions.numpy()]
        columns = {
            "neighbours": neighbours.tolist(),
            "similarities": similarities.tolist(),
            "first_match": scores.first_hit.fillna(np.inf).to_numpy(),
        }
        self.queries = pd.DataFrame(columns, index=queries)[scores.partners.to_numpy() > 0]

    def wrong(self) -> list[int]:
        """The queries whose nearest image is of another class, worst first."""
        ranks = self.queries.first_match
        return ranks[ranks > 1].sort_values(ascending=False, kind="stable").index.tolist()

    def right_unlike(self, other: "Stage") -> list[int]:
        """The queries that this stage gets right and `other` gets wrong, with `other`'s worst first."""
        wrong_here = set(self.wrong())
        return [query for query in other.wrong() if query not in wrong_here]

    def confusions(self) -> pd.DataFrame:
        """For a `label` and the class that it was `taken_for`: the `count` of such queries, `of` how many."""
        found = [neighbours[0] for neighbours in self.queries.neighbours]
        pairs = pd.DataFrame({"label": self.labels[self.queries.index], "taken_for": self.labels[found]})
        counts = pairs[pairs.label != pairs.taken_for].value_counts().reset_index()
        counts["of"] = counts.label.map(pairs.label.value_counts())
        return counts.sort_values(["count", "of", "label", "taken_for"], ascending=[False, True, True, True])

    def first_match(self, query: int) -> str:
        rank = self.queries.first_match[query]
        return f"{rank:.0f}" if np.isfinite(rank) else f">{DEPTH}"
