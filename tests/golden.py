"""Check that a refactoring changes no result: `python tests/golden.py record|compare FILE`.

`record` writes the run key, record fields, `code_version`, codes and predictions of every method
and encoder option. `compare` recomputes them and exits with 1 unless they are bit-identical.
Floating-point results depend on the processor, so both commands must run on one machine.
"""

import contextlib
import hashlib
import json
import runpy
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import binexp
from binexp.binarizers import BINARIZERS

FIXTURE_DIRECTORY = Path(__file__).resolve().parent / "formats"
GENERATOR = runpy.run_path(str(FIXTURE_DIRECTORY / "generate.py"))
TABLE, VECTORS, LABELED_VECTORS = (GENERATOR[n] for n in ("TABLE", "VECTORS", "LABELED_VECTORS"))
VOLATILE_FIELDS = {"id", "baseline_run", "finished", "code_version", "current", "stale"}
DHE = GENERATOR["CASES"]["embedder-dhe"]
VARIANTS = {
    "double-combine": GENERATOR["CASES"]["embedder-double"] | {"double.combine": "sum"},
    "dhe-layers": DHE | {"dhe.layers": 2, "dhe.batch_norm": False, "dhe.side": "user:site"},
    "encoder": TABLE | {"encoder.output_width": 4, "encoder.dropout": 0.2, "encoder.crosses": 0},
    "pretrain": TABLE | {"pretrain": "scarf", "scarf.epochs": 2},
    "penalties": TABLE | {"l1": 0.01, "l2": 0.01, "bias": False, "teacher": "labels"},
    "label-noise": TABLE | {"label_noise": 0.1, "labelled": 0.8, "imbalance": 1.5},
    "group-split": TABLE | {"split": "group:user", "retrieval": True},
    "weights": TABLE | {"weight": "spend", "drop": ["tier", "e0", "e1"]},
    "numeric": TABLE | {"target": "spend", "drop": ["click", "tier", "e0", "e1"]},
    "multiclass": TABLE | {"target": "tier", "drop": ["click", "spend"], "method": "distil"},
    "simulator": {"simulated_rows": 5_000, "hashes": 64, "encoder.epochs": 2},
    "kmh": VECTORS | {"method": "kmh", "kmh.cell_bits": 2},
}
for method_name in BINARIZERS:
    bit_count = {"rabitq": 72, "kmh-naive": 3}.get(method_name, 8)
    VARIANTS[f"method-{method_name}"] = LABELED_VECTORS | {
        "method": method_name,
        "hashes": bit_count,
    }
for method_name in ("spread", "dh", "bdnn", "dsh", "subic", "learnable", "two-head"):
    VARIANTS[f"joint-{method_name}"] = TABLE | {
        "method": method_name,
        f"{method_name}.joint": True,
        f"{method_name}.epochs": 2,
    }
CASES = GENERATOR["CASES"] | VARIANTS


def compute_digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]


def compute_case(name, options):
    if options.get("data") == "table.csv" and "embedding" not in options:
        unused_columns = ["p_click"] if "probe" in options else ["p_click", "buy"]
        options = options | {"drop": [*options["drop"], *unused_columns]}
    record = binexp.run(options=options).iloc[-1].dropna()
    result = {
        field: repr(value)
        for field, value in record.items()
        if field not in VOLATILE_FIELDS and not field.endswith("seconds")
    }
    if "data" not in options:
        return result
    manifest = binexp.export(record["id"], name, prune=name.startswith("pruned"))
    bundle = binexp.load_bundle(name)
    result["bundle_code_version"] = manifest["code_version"]
    result["codes"] = compute_digest(bundle.encode(options["data"]))
    if "target" in options:
        predictions = bundle.predict(options["data"]).select_dtypes("number")
        result["predictions"] = compute_digest(predictions.to_numpy())
    return result


def compute_results():
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for file_name in ("table.csv", "vectors.npy", "outliers.npy"):
            shutil.copy(FIXTURE_DIRECTORY / "0.5.0-compressor" / file_name, file_name)
        return {name: compute_case(name, options) for name, options in CASES.items()}


def main(command, path):
    warnings.simplefilter("ignore")
    actual = compute_results()
    if command == "record":
        path.write_text(json.dumps(actual, indent=1) + "\n")
        return 0
    difference_count = 0
    for name, expected in json.loads(path.read_text()).items():
        for field in sorted(expected.keys() | actual[name].keys()):
            if expected.get(field) != actual[name].get(field):
                print(f"{name}.{field}: {expected.get(field)} -> {actual[name].get(field)}")
                difference_count += 1
    print(f"{len(actual)} cases, {difference_count} differences")
    return int(difference_count > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2]).resolve()))
