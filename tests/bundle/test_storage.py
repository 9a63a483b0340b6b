"""Integrity checks of a bundle's files, and protection of existing files from being overwritten."""

import json
import shutil
from pathlib import Path

import pytest

import binexp

PREDICT_COMMAND = "predict model new.csv -o scores.csv"


@pytest.fixture(autouse=True)
def run_id(run_cli, list_runs, click_frame):
    """Train on log.csv, export the run to model/, write new.csv, and return the run's id."""
    run_cli("run --data log.csv --target click --drop buy --set encoder.epochs=3")
    run_id = list_runs()[-1]["id"]
    run_cli("export", run_id, "model")
    click_frame.head(100).to_csv("new.csv", index=False)
    return run_id


def test_damaged_or_newer_bundle_is_rejected(run_cli):
    manifest_path = Path("model/bundle.json")
    model_path = Path("model/model.safetensors")
    manifest_bytes = manifest_path.read_bytes()
    model_bytes = model_path.read_bytes()
    flipped_byte = bytes([model_bytes[-1] ^ 1])
    newer_manifest = json.loads(manifest_bytes) | {"format_version": 3}
    model_message = "model.safetensors does not match its checksum"
    manifest_message = "bundle.json does not match its checksum"

    for path, content, message in [
        (model_path, model_bytes[:-9], model_message),
        (model_path, model_bytes[:-1] + flipped_byte, model_message),
        (manifest_path, manifest_bytes[:50], "is damaged"),
        (manifest_path, manifest_bytes.replace(b"128", b"256"), manifest_message),
        (manifest_path, json.dumps(newer_manifest).encode(), "upgrade binexp"),
    ]:
        path.write_bytes(content)
        assert message in run_cli(PREDICT_COMMAND, status=2).stderr
        manifest_path.write_bytes(manifest_bytes)
        model_path.write_bytes(model_bytes)
    assert not Path("scores.csv").exists()


def test_export_rejects_non_empty_directory(run_cli, run_id):
    result = run_cli("export", run_id, "model", status=2)

    assert "is not an empty directory; export never overwrites files" in result.stderr


def test_output_cannot_overwrite_input(run_cli):
    assert "is an input" in run_cli("predict model new.csv -o new.csv", status=2).stderr


def test_output_cannot_overwrite_training_data(click_frame):
    bundle = binexp.load_bundle("model")

    def assert_output_is_rejected(output_path):
        expected = output_path.read_bytes()
        with pytest.raises(binexp.InputError, match="is training data"):
            bundle.predict_to(click_frame, output_path)
        assert output_path.read_bytes() == expected

    assert_output_is_rejected(Path("log.csv").resolve())
    shutil.copy("log.csv", "copy.csv")
    assert_output_is_rejected(Path("copy.csv"))  # The content matches, but not the path.
    Path("log.csv").write_text("edited after training")
    assert_output_is_rejected(Path("log.csv"))  # The path matches, but not the content.
