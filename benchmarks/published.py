"""Reproduce published k-NN error rates: `python -m benchmarks.published DATA_DIRECTORY`."""

import argparse
from pathlib import Path

from benchmarks.datasets import load_table
from separa import KNNClassifier

# Name, k, training rows (None: the standard split; 0: leave-one-out), the published error in %.
FIGURES = [
    ("usps", 1, None, 5.5, "Hastie, Tibshirani and Friedman, table 13.1"),
    ("satimage", 5, None, 9.5, "Hastie, Tibshirani and Friedman, section 13.3.2"),
    ("ionosphere", 1, 200, 7.9, "the UCI notes"),
    ("sonar", 1, 0, 17.3, "the UCI notes"),
]
# The published figures are rounded, and their rules for ties are not stated.
TOLERANCE = 0.3


def compute_error_rate(X, y, k, n_train):
    if n_train == 0:
        return 1 - KNNClassifier().fit(X, y).leave_one_out_accuracies_[k - 1]
    return 1 - KNNClassifier(k).fit(X[:n_train], y[:n_train]).score(X[n_train:], y[n_train:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains usps.npz, satimage.npz, etc.")
    directory = parser.parse_args().directory
    mismatches = []
    for name, k, n_train, published, source in FIGURES:
        X, y, standard_size = load_table(directory, name)
        error = 100 * compute_error_rate(X, y, k, standard_size if n_train is None else n_train)
        print(f"{name}, {k}-NN: error {error:.2f}%; published {published}% ({source})")
        if abs(error - published) > TOLERANCE:
            mismatches.append(name)
    if mismatches:
        raise SystemExit(f"Not reproduced: {', '.join(mismatches)}")


if __name__ == "__main__":
    main()
