"""Reading and writing a bundle's directory: a JSON manifest and a safetensors model."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

import binexp
from binexp.bundle.model import BundleModel
from binexp.bundle.schema import BUNDLE_SCHEMA
from binexp.core.serialization import compute_content_digest, load_artifact, save_artifact
from binexp.data.files import compute_file_digest, find_files
from binexp.exceptions import InputError
from binexp.fingerprint import compute_package_fingerprint
from binexp.options import PATH_NAMES
from binexp.records import Manifest
from binexp.utils.hashing import compute_digest, compute_file_sha256
from binexp.utils.io import stage_output

BUNDLE_FORMAT_NAME = "binexp bundle"
BUNDLE_FORMAT_VERSION = 2
MANIFEST_FILE_NAME = "bundle.json"
MODEL_FILE_NAME = "model.safetensors"


def check_output_directory(directory: Path) -> None:
    """Raise `InputError` unless `directory` is absent or empty."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(
            f"{directory} exists and is not an empty directory; export never overwrites files"
        )


def write_bundle(model: BundleModel, metadata: Manifest, directory: Path) -> Manifest:
    """Write `model` to `directory` atomically. Return the manifest, which includes `metadata`."""
    manifest: Manifest = {
        "format": BUNDLE_FORMAT_NAME,
        "format_version": BUNDLE_FORMAT_VERSION,
        "binexp": {"version": binexp.__version__, "fingerprint": compute_package_fingerprint()},
    }
    manifest |= _summarize_model(model) | metadata
    with stage_output(directory, make_parents=True) as temporary_directory:
        temporary_directory.mkdir()
        model_path = temporary_directory / MODEL_FILE_NAME
        manifest_path = temporary_directory / MANIFEST_FILE_NAME
        try:
            save_artifact(model, model_path, BUNDLE_SCHEMA)
        except SafetensorError as error:
            raise OSError(str(error)) from None
        manifest["sha256"] = {MODEL_FILE_NAME: compute_file_sha256(model_path)}
        manifest["checksum"] = compute_digest(manifest)
        manifest_path.write_text(json.dumps(manifest, indent=2) + "\n")
        model_path.chmod(manifest_path.stat().st_mode)
    return manifest


def _summarize_model(model: BundleModel) -> Manifest:
    """Return the manifest entries that describe the inputs, code and outcomes of `model`."""
    code_summary = None
    if model.binarizer_model:
        sample_code = model.make_sample_code()
        code_summary = {
            "bits": sample_code.bits_per_row,
            "bytes": sample_code.to_bytes().shape[1],
            "cell_bits": sample_code.cell_bits,
            "distance": model.binarizer_model.distance,
        }
    dimension = model.input_schema.vector_dimension
    # The codes of two bundles are comparable only if their code versions are equal.
    code_version = compute_content_digest([model.encoder, model.binarizer_model], BUNDLE_SCHEMA)
    return {
        "code_version": code_version,
        "code": code_summary,
        "inputs": {"vector_width": dimension} if dimension else model.input_schema.input_kinds,
        "outcomes": {
            outcome.name: {"kind": outcome.kind, "classes": outcome.classes}
            for outcome in model.outcomes
        },
    }


def read_bundle(directory: Path) -> tuple[BundleModel, Manifest]:
    """Return the model and manifest in `directory`, or raise `InputError` if they are invalid."""
    manifest_path = directory / MANIFEST_FILE_NAME
    if not manifest_path.is_file():
        raise InputError(f"{directory} is not a bundle: it has no {MANIFEST_FILE_NAME}")
    try:
        manifest = json.loads(manifest_path.read_bytes())
        _check_format(manifest, directory)
        _verify_checksums(manifest, directory)
        model = load_artifact(directory / MODEL_FILE_NAME, BUNDLE_SCHEMA, is_memory_mapped=False)
        if not isinstance(model, BundleModel):
            raise ValueError(f"{MODEL_FILE_NAME} does not contain a model")
    except InputError:
        raise
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        reason = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"the bundle {directory} is damaged: {reason}") from None
    return model, manifest


def _check_format(manifest: Manifest, directory: Path) -> None:
    if manifest["format"] != BUNDLE_FORMAT_NAME:
        raise InputError(
            f"{directory} is not a binexp bundle: its format is {manifest['format']!r}, "
            f"not {BUNDLE_FORMAT_NAME!r}"
        )
    if manifest["format_version"] > BUNDLE_FORMAT_VERSION:
        raise InputError(
            f"{directory} has bundle format {manifest['format_version']}, but this version of "
            f"binexp reads formats up to {BUNDLE_FORMAT_VERSION}; upgrade binexp"
        )


def _verify_checksums(manifest: Manifest, directory: Path) -> None:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    if compute_digest(content) != manifest["checksum"]:
        raise ValueError(f"{MANIFEST_FILE_NAME} does not match its checksum")
    if compute_file_sha256(directory / MODEL_FILE_NAME) != manifest["sha256"][MODEL_FILE_NAME]:
        raise ValueError(f"{MODEL_FILE_NAME} does not match its checksum")


def is_training_file(path: Path, manifest: Mapping[str, Any], bundle_directory: Path) -> bool:
    """Return whether `path` has the recorded path or the content of one of the training files.

    The recorded paths are relative to the ledger, which is assumed to be in the working directory
    or in the parent of `bundle_directory`.
    """
    if not path.is_file():
        return False
    options = manifest["options"]
    sources = [options[name] for name in PATH_NAMES if name in options]
    for directory, source in product((Path(), bundle_directory.parent), sources):
        with suppress(InputError):  # Raised if the training data has moved.
            if any(map(path.samefile, find_files(str(directory / source)))):
                return True
    return compute_file_digest(path) in manifest.get("input_digests", [])
