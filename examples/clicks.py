"""Find the smallest code that keeps a click model's skill, and one for similarity search in faiss.

    pip install faiss-cpu
    python clicks.py LOG TARGET [SPLIT]

LOG is the path of a table, TARGET is its click column, and SPLIT is a value of `--split`, such as
time:hour. The ledger, the bundles and scores.csv are written to the working directory.
"""

import sys
from pathlib import Path

import binexp

NEIGHBOR_COUNT = 5


def export_best_bundle(where=""):
    """Export and load the smallest code that matches `where` and keeps 99% of the BSS."""
    verdict = binexp.best(keep=0.99, where=where).iloc[0]
    print(f"{verdict.answer}: {verdict.options} at {verdict.hashes} bits keeps {verdict.kept:.1%}")
    bundle_directory = Path(f"code-{verdict.run}")
    if not bundle_directory.exists():
        binexp.export(verdict.run, bundle_directory)
    return binexp.load_bundle(bundle_directory)


def run_study(log_path, target, split=None):
    common_options = {"target": target, "split": split, "teacher": "dense", "retrieval": True}
    binexp.run(log_path, method="distil", hashes=[4, 8, 16], **common_options)
    binexp.run(log_path, method=["lsh", "offset"], hashes=[64, 256, 1024], **common_options)

    prediction_bundle = export_best_bundle()
    prediction_bundle.predict_to(log_path, "scores.csv")

    # A `distil` code quantizes the logit, so its Hamming distance does not measure similarity.
    search_bundle = export_best_bundle(where="distance = hamming")
    codes = search_bundle.encode(log_path)
    index = search_bundle.faiss_index(codes)
    _, neighbor_indices = index.search(codes[:1], NEIGHBOR_COUNT)
    print("Nearest neighbors of row 0:", neighbor_indices[0])


if __name__ == "__main__":
    run_study(*sys.argv[1:])
