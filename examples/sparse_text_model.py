"""From an svmlight file of text features to a sparse model, chosen by cross-validation.

    python examples/sparse_text_model.py [FILE]

Without a file it writes one of made-up reviews, in which 60 of 30,000 words carry the rating.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from sklearn.datasets import dump_svmlight_file
from sklearn.feature_extraction.text import TfidfTransformer

from fasthuber import FastHuberRegressorCV, load_svmlight


def write_reviews(path, reviews=6000, words=30_000, length=80):
    rng = np.random.default_rng(0)
    used = (words ** rng.random(reviews * length)).astype(np.int32) - 1  # by Zipf's law
    starts = np.arange(0, len(used) + 1, length, dtype=np.int32)
    counts = sp.csr_array((np.ones(len(used)), used, starts), (reviews, words))
    counts.sum_duplicates()
    effects = np.zeros(words)
    effects[rng.choice(np.arange(10, 300), 60, replace=False)] = rng.normal(0, 0.8, 60)
    ratings = 3 + counts @ effects + 0.4 * rng.standard_t(2, reviews)
    dump_svmlight_file(counts, ratings, str(path))
    return path


def main(path):
    counts, y = load_svmlight(path)
    n = len(y) * 4 // 5
    weighting = TfidfTransformer().fit(counts[:n])
    train, test = weighting.transform(counts[:n]), weighting.transform(counts[n:])

    model = FastHuberRegressorCV(l1_ratio=1.0, verbose=True).fit(train, y[:n])
    print(
        f"alpha = {model.alpha_:.2g} keeps {np.count_nonzero(model.coef_)} of {train.shape[1]} "
        "words"
    )
    print("The strongest are columns", np.argsort(-np.abs(model.coef_))[:10])
    for name, predicted in (
        ("the median rating", np.median(y[:n])),
        ("the model", model.predict(test)),
    ):
        print(f"Held-out median error of {name}: {np.median(np.abs(predicted - y[n:])):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if len(sys.argv) > 1 else write_reviews(Path(folder, "reviews.svm")))
