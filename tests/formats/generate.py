"""Write the format fixtures of the installed release: `python generate.py DIRECTORY [CASE...]`.

The directory gets a ledger, its synthetic input files, and one bundle for each named case, or for
all of `CASES`, with the codes and predictions that the release computed. A committed directory is
never rewritten.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import binexp

ROW_COUNT = 600
EXPECTED_ROW_COUNT = 24
SMALL_ENCODER = {
    "encoder.width": 8,
    "encoder.hidden": 8,
    "encoder.lookup_width": 2,
    "encoder.bins": 4,
    "encoder.epochs": 4,
    "encoder.rate": 0.02,
}
TABLE = {"data": "table.csv", "target": "click", "drop": ["spend", "tier", "e0", "e1"], "hashes": 8}
TABLE |= SMALL_ENCODER
ALL_OUTCOMES = TABLE | {"also_target": ["spend", "tier"], "probe": "buy", "drop": ["e0", "e1"]}
VECTORS = {"data": "vectors.npy", "hashes": 8}
LABELED_VECTORS = VECTORS | {"labels": "table.csv", "target": "click"}
EMBEDDERS = ("hash", "double", "frequency", "bloom", "qr", "hash-embedding", "dhe")
CASES = {
    "float": ALL_OUTCOMES | {"method": "float", "holdout": 0.4},
    "lsh": ALL_OUTCOMES,
    "dense": ALL_OUTCOMES | {"method": "dense"},
    "hidden-layer": TABLE | {"hidden": 4},
    "time-features": TABLE | {"split": "time:time", "time_features": True},
    "sign": TABLE | {"method": "sign"},
    "probit": LABELED_VECTORS | {"method": "probit"},
    "pq": VECTORS | {"method": "pq", "pq.cell_bits": 4},
    "rabitq": VECTORS | {"method": "rabitq", "hashes": 72},
    "subic": LABELED_VECTORS | {"method": "subic", "subic.epochs": 1},
    "joint": TABLE | {"method": "ste", "ste.joint": True, "ste.epochs": 1},
    "distil": TABLE | {"method": "distil"},
    "distil-student": LABELED_VECTORS | {"method": "distil", "baseline": "p_click"},
    "distil-neighbors": VECTORS | {"method": "distil", "distil.hidden": 8, "distil.epochs": 1},
    "pruned-lsh": LABELED_VECTORS | {"hashes": 64, "l1": 0.02},
    "pruned-rabitq": LABELED_VECTORS | {"method": "rabitq", "hashes": 96, "l1": 0.02},
    "dense-vectors": LABELED_VECTORS | {"method": "dense"},
    "compressor": LABELED_VECTORS | {"data": "outliers.npy"},
    "embedding-columns": {"data": "table.csv", "target": "click", "embedding": "e?", "hashes": 8},
    "as-features": LABELED_VECTORS | SMALL_ENCODER | {"as_features": True},
    "scarf": TABLE | {"encoder.preset": "scarf", "pretrain": "scarf", "scarf.epochs": 1},
    "prototypes": ALL_OUTCOMES | {"objective": "prototypes"},
}
for embedder in EMBEDDERS:
    CASES[f"embedder-{embedder}"] = TABLE | {
        "embedder": embedder,
        "budget": 1,
        "encoder.min_count": 1,
        "encoder.lookup_width": 24 if embedder == "dhe" else 4,
    }


def write_inputs():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(ROW_COUNT, 8)).round(2).astype(np.float32)
    site = rng.integers(4, size=ROW_COUNT)
    device = rng.integers(2, size=ROW_COUNT)
    logits = 1.5 * vectors[:, 0] + vectors[:, 1] ** 2 - 1 + 3 * ((site + device) % 2 - 0.5)
    probabilities = 1 / (1 + np.exp(-logits))
    table = pd.DataFrame(
        {
            "user": [f"u{number}" for number in rng.integers(90_000, size=ROW_COUNT)],
            "site": [f"s{number}" for number in site],
            "device": device,
            "price": np.where(rng.random(ROW_COUNT) < 0.05, np.nan, vectors[:, 0]),
            "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.permutation(ROW_COUNT), "h"),
            "e0": vectors[:, 0],
            "e1": vectors[:, 1],
            "p_click": probabilities.round(3),
            "click": (rng.random(ROW_COUNT) < probabilities).astype(int),
            "buy": (vectors[:, 0] + rng.normal(size=ROW_COUNT) > 0.5).astype(int),
            "spend": (20 + 5 * vectors[:, 0] + rng.normal(size=ROW_COUNT)).round(2),
            "tier": pd.cut(logits + rng.logistic(size=ROW_COUNT), 3, labels=["a", "b", "c"]),
        }
    )
    table.to_csv("table.csv", index=False)
    np.save("vectors.npy", vectors)
    vectors[::40, 7] = np.linspace(10_000, 20_000, ROW_COUNT // 40)  # recurring extreme values
    np.save("outliers.npy", vectors)


def write_bundle(name, options):
    if options["data"] == "table.csv" and "embedding" not in options:
        options = options | {"drop": [*options["drop"], "p_click"]}
        if "probe" not in options:
            options["drop"].append("buy")
    run_id = binexp.run(options=options).id.iloc[-1]
    directory = Path("bundles", name)
    binexp.export(run_id, directory, prune=name.startswith("pruned"))
    bundle = binexp.load_bundle(directory)
    expected = {
        "input": options["data"],
        "codes": bundle.encode(options["data"])[:EXPECTED_ROW_COUNT].tolist(),
    }
    if "target" in options:
        predictions = bundle.predict(options["data"]).head(EXPECTED_ROW_COUNT)
        expected["predictions"] = predictions.to_dict("list")
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")


def main(output_directory, case_names):
    output_directory.mkdir()
    os.chdir(output_directory)
    write_inputs()
    for name in case_names or CASES:
        write_bundle(name, CASES[name])
    binexp.run(options=LABELED_VECTORS | {"seed": [0, 1], "teacher": ["labels", "dense"]})
    records = binexp.read_runs().drop(columns="stale")
    records.to_json("runs.json.gz", orient="records", double_precision=15)
    shutil.rmtree(".binexp")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
