"""Ledgers and bundles of earlier releases must load without loss. Never regenerate their files."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from binexp import load_bundle, read_runs

FORMATS_DIRECTORY = Path(__file__).parent / "formats"
# formats/generate.py writes one directory for each release.
RELEASE_DIRECTORIES = sorted(path.parent for path in FORMATS_DIRECTORY.glob("*/bundles"))
BUNDLE_DIRECTORIES = sorted(FORMATS_DIRECTORY.glob("*/bundles/*"))


@pytest.mark.usefixtures("click_frame")
def test_format_1_ledger_is_readable_and_appendable(run_cli, list_runs):
    original_path = FORMATS_DIRECTORY / "ledger-1.sqlite"
    shutil.copy(original_path, "ledger.sqlite")

    original_runs = list_runs()
    assert len(original_runs) == 20
    assert original_runs[1]["hashes"] == 128
    assert round(original_runs[1]["test_bss"], 4) == 0.0118

    table_records = json.loads(run_cli("table --experiment hashes --format json").stdout)
    assert table_records[1]["difference_margin"] == pytest.approx(0.0014, abs=1e-4)
    for command in ("show f3cd6a", "compare f3cd6a 53ac3f", "best --keep 0.8", "report"):
        run_cli(command)
    assert Path("ledger.sqlite").read_bytes() == original_path.read_bytes()

    run_cli("run --data log.csv --target click")
    runs = list_runs()
    assert len(runs) > 20
    assert runs[:20] == original_runs


def test_format_1_bundle_reproduces_codes_and_predictions():
    bundle = load_bundle(FORMATS_DIRECTORY / "bundle-1")
    frame = pd.read_csv(FORMATS_DIRECTORY / "bundle-1.csv")

    predictions = bundle.predict(frame)
    codes = bundle.encode(frame)

    expected_predictions = frame[["p_click", "p_buy"]]
    np.testing.assert_allclose(predictions[["click", "buy"]], expected_predictions, atol=1e-4)
    assert codes.view("<u2")[:, 0].tolist() == frame.code.tolist()


@pytest.mark.parametrize(
    "directory", BUNDLE_DIRECTORIES, ids=lambda path: f"{path.parents[1].name}-{path.name}"
)
def test_released_bundle_reproduces_codes_and_predictions(directory):
    expected = json.loads((directory / "expected.json").read_text())
    input_path = directory.parents[1] / expected["input"]
    row_count = len(expected["codes"])

    bundle = load_bundle(directory)

    np.testing.assert_allclose(bundle.encode(input_path)[:row_count], expected["codes"], atol=1e-5)
    if "predictions" in expected:
        pd.testing.assert_frame_equal(
            bundle.predict(input_path).head(row_count),
            pd.DataFrame(expected["predictions"]),
            check_dtype=False,
            atol=1e-4,
        )


@pytest.mark.parametrize("directory", RELEASE_DIRECTORIES, ids=lambda path: path.name)
def test_released_ledger_preserves_every_field(run_cli, directory):
    shutil.copy(directory / "ledger.sqlite", "ledger.sqlite")
    expected_runs = json.loads(gzip.decompress((directory / "runs.json.gz").read_bytes()))

    actual_runs = read_runs().to_dict("records")

    for actual_run, expected_run in zip(actual_runs, expected_runs, strict=True):
        for field, value in expected_run.items():
            if value is not None:
                assert actual_run[field] == pytest.approx(value), field
        run_cli("show", expected_run["id"])
    for command in ("table --all", "best --all", "report"):
        run_cli(command)
    assert Path("ledger.sqlite").read_bytes() == (directory / "ledger.sqlite").read_bytes()
