"""The bundle schema decouples stored names from Python names."""

import inspect
import json
import re
from dataclasses import fields, make_dataclass, replace
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import safetensors

from binexp.bundle.model import BundleModel
from binexp.bundle.schema import BUNDLE_CLASSES, BUNDLE_SCHEMA, NETWORK_WEIGHTS
from binexp.bundle.storage import read_bundle, write_bundle
from binexp.core.serialization import (
    Artifact,
    Schema,
    compute_content_digest,
    load_artifact,
    save_artifact,
)
from binexp.data.type_inference import CategoryFormat

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"
MODEL_PATHS = sorted(FORMATS_DIRECTORY.rglob("model.safetensors"))
LSH_MODEL_PATH = FORMATS_DIRECTORY / "0.3.0/bundles/lsh/model.safetensors"


def get_fixture_id(path):
    return str(path.parent.relative_to(FORMATS_DIRECTORY))


def read_manifest(model_path):
    return json.loads(model_path.with_name("bundle.json").read_text())


def read_metadata(model_path):
    with safetensors.safe_open(model_path, "pt") as file:
        return file.metadata()


def read_stored_fields(model_path):
    """Return the field names by tag, for each class in the file."""
    stored_fields = {}

    def record_class(node):
        if node.keys() == {"class", "fields"}:
            stored_fields[node["class"]] = list(node["fields"]["dict"])
        return node

    json.loads(read_metadata(model_path)["layout"], object_hook=record_class)
    return stored_fields


def select_stored_classes(model_path):
    """Return the file's schema entries, without the fields that later releases added."""
    entries = []
    for tag, names in read_stored_fields(model_path).items():
        entry = BUNDLE_SCHEMA.get_by_tag(tag)
        attributes = {name: value for name, value in entry.attributes.items() if name in names}
        entries.append(replace(entry, attributes=attributes))
    return entries


def replace_entry(tag, /, **changes):
    """Return `BUNDLE_CLASSES` with `changes` applied to the entry of `tag`."""
    return [replace(entry, **changes) if entry.tag == tag else entry for entry in BUNDLE_CLASSES]


def rename_module_attributes(module_schema):
    """Return `module_schema` with the prefix `new_` on every Python name, recursively."""
    renamed = {}
    for name, entry in module_schema.items():
        if isinstance(entry, str):
            renamed[name] = f"new_{entry}"
        else:
            attribute, submodule_schema = entry
            renamed[name] = (f"new_{attribute}", rename_module_attributes(submodule_schema))
    return renamed


def rename_python_names(entry):
    """Return `entry` for a class with a new name and new field names, declared in reverse order."""
    attributes = {name: f"new_{attribute}" for name, attribute in entry.attributes.items()}
    artifact_class = make_dataclass(
        f"New{entry.tag}", reversed(attributes.values()), bases=(Artifact,), frozen=True, eq=False
    )
    state_dicts = {
        name: rename_module_attributes(module_schema)
        for name, module_schema in entry.state_dicts.items()
    }
    return replace(
        entry, artifact_class=artifact_class, attributes=attributes, state_dicts=state_dicts
    )


def find_reachable_classes(annotation, visited):
    """Add the `Artifact` classes that a value of type `annotation` can contain to `visited`."""
    for argument in get_args(annotation):
        find_reachable_classes(argument, visited)
    if inspect.isclass(annotation) and Artifact in annotation.__mro__ and annotation not in visited:
        visited.add(annotation)
        hints = get_type_hints(annotation)
        field_types = [hints[field.name] for field in fields(annotation)]
        for child in [*annotation.__subclasses__(), *field_types]:
            find_reachable_classes(child, visited)


@pytest.mark.parametrize("entry", BUNDLE_CLASSES, ids=lambda entry: entry.tag)
def test_entry_maps_each_dataclass_field_once(entry):
    expected = sorted(field.name for field in fields(entry.artifact_class))

    assert sorted(entry.attributes.values()) == expected


def test_schema_lists_every_class_that_a_model_can_contain():
    reachable = set()
    find_reachable_classes(BundleModel, reachable)

    expected = {
        artifact_class
        for artifact_class in reachable
        if artifact_class.__module__.startswith("binexp.")
        and not inspect.isabstract(artifact_class)
    }
    assert set(BUNDLE_SCHEMA.entries_by_class) == expected


def test_every_stored_field_has_a_fixture():
    actual = {
        (tag, *names) for path in MODEL_PATHS for tag, names in read_stored_fields(path).items()
    }

    assert {(entry.tag, *entry.attributes) for entry in BUNDLE_CLASSES} <= actual


@pytest.mark.parametrize("path", MODEL_PATHS, ids=get_fixture_id)
def test_rewritten_bundle_keeps_code_version(path):
    model, manifest = read_bundle(path.parent)
    schema = Schema(select_stored_classes(path))

    new_manifest = write_bundle(model, {}, Path("copy"))

    code_version = compute_content_digest([model.encoder, model.binarizer_model], schema)
    assert code_version == manifest["code_version"]
    # Format 2 added preprocessor fields, which the encoder's digest covers.
    if manifest["format_version"] == 2 or model.encoder is None:
        assert new_manifest["code_version"] == manifest["code_version"]
    if manifest["format_version"] == 2:
        assert Path("copy/model.safetensors").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("path", MODEL_PATHS, ids=get_fixture_id)
def test_renaming_python_names_changes_neither_file_nor_code_version(path):
    schema = Schema([rename_python_names(entry) for entry in select_stored_classes(path)])

    model = load_artifact(path, schema)
    save_artifact(model, Path("copy"), schema)

    assert type(model).__name__ == "NewModel"
    assert read_metadata(Path("copy")) == read_metadata(path)
    attribute_names = schema.get_by_instance(model).attributes
    encoder = getattr(model, attribute_names["encoder"])
    binarizer_model = getattr(model, attribute_names["coder"])
    code_version = compute_content_digest([encoder, binarizer_model], schema)
    assert code_version == read_manifest(path)["code_version"]
    if encoder:
        weights = getattr(encoder, schema.get_by_instance(encoder).attributes["weights"])
        assert all(re.fullmatch(r"new_\w+(\.(new_\w+|\d+))+", key) for key in weights)


def test_schema_rejects_duplicate_tag():
    with pytest.raises(ValueError, match="duplicate tag: 'Cuts'"):
        Schema(replace_entry("Planes", tag="Cuts"))


def test_schema_rejects_duplicate_class():
    with pytest.raises(ValueError, match="duplicate class"):
        Schema(replace_entry("Planes", artifact_class=BundleModel))


def test_save_artifact_rejects_duplicate_module_attribute():
    module_schema = NETWORK_WEIGHTS | {"duplicate": NETWORK_WEIGHTS["body"]}
    schema = Schema(replace_entry("Encoder", state_dicts={"weights": module_schema}))

    with pytest.raises(ValueError, match="duplicate module attribute"):
        save_artifact(load_artifact(LSH_MODEL_PATH, BUNDLE_SCHEMA), Path("copy"), schema)


@pytest.mark.parametrize(
    ("tag", "changes", "message"),
    [
        ("Planes", {"tag": "Other"}, "class 'Planes' is unknown"),
        ("Planes", {"attributes": {}}, "class 'Planes' has an unknown field 'normals'"),
        ("Encoder", {"state_dicts": {"weights": {}}}, "no entry for 'body' in the weight key"),
    ],
)
def test_load_artifact_rejects_name_without_entry(tag, changes, message):
    with pytest.raises(ValueError, match=message):
        load_artifact(LSH_MODEL_PATH, Schema(replace_entry(tag, **changes)))


def test_save_artifact_rejects_class_without_entry():
    with pytest.raises(TypeError, match="the schema has no entry"):
        save_artifact(Artifact(), Path("copy"), BUNDLE_SCHEMA)


def test_category_format_keeps_its_stored_keys():
    """A bundle stores it as a JSON string, which the schema does not translate."""
    stored = {
        "literal_markers": ["NA"],
        "null_label": "None",
        "boolean_labels": ["True"],
        "digit_count": 3,
        "integer_suffix": ".0",
        "needs_text": True,
    }
    text = json.dumps(stored)

    assert CategoryFormat.from_json(text).to_json() == text
