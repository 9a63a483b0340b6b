"""Serialize artifacts, the frozen dataclasses that tasks return, as safetensors files.

The arrays are the file's tensors. The rest of the artifact is a JSON tree that refers to them by
name. It is stored in the file's metadata under "layout", beside a "checksum". These keys and those
of the tree ("tensor", "array", "dict", "class", "fields") belong to the bundle format.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from binexp.utils.hashing import compute_digest
from binexp.utils.trees import map_leaves

# Maps each stored segment of a `state_dict` key to the name of a parameter or buffer, or to the
# name and the schema of a submodule. The indices of a `Sequential` or `ModuleList` have no entry.
ModuleSchema: TypeAlias = dict[str, "str | tuple[str, ModuleSchema]"]

# Every subclass of `Artifact`, by qualified name. Only the default schema, which the cache uses,
# reads this registry.
_CLASSES: dict[str, type["Artifact"]] = {}

HEADER_SIZE_BYTES = 8  # A safetensors file starts with its header's size, a little-endian uint64.


@dataclass(frozen=True, eq=False)
class Artifact:
    """Base class of the values that `save_artifact` writes and `load_artifact` reads.

    Declare a subclass with `@dataclass(frozen=True, eq=False)`. Its fields may hold CPU tensors,
    numpy arrays, JSON scalars, other artifacts, and lists and string-keyed dicts of these.

    See Also
    --------
    ClassSchema : Maps a subclass and its attributes to stored names.

    Notes
    -----
    Defining a subclass registers it in the default schema, which stores Python names and serves
    the cache. A class that a bundle can contain also needs an entry in `binexp.bundle.schema`.
    """

    def __init_subclass__(cls) -> None:
        _CLASSES[f"{cls.__module__}.{cls.__qualname__}"] = cls


@dataclass(frozen=True)
class ClassSchema:
    """The stored names of one `Artifact` class.

    Attributes
    ----------
    tag : str
        The stored name of the class.
    artifact_class : type
        The Python class.
    attributes : dict
        The attribute name of each stored field, in stored order.
    state_dicts : dict
        The `ModuleSchema` of each stored field that holds a `state_dict`.
    """

    tag: str
    artifact_class: type[Artifact]
    attributes: dict[str, str]
    state_dicts: dict[str, ModuleSchema] = field(default_factory=dict)

    def get_stored_fields(self, artifact: Artifact) -> dict[str, Any]:
        """Return the attributes of `artifact` by stored field, with stored `state_dict` keys."""
        values = {name: getattr(artifact, attribute) for name, attribute in self.attributes.items()}
        for name, module_schema in self.state_dicts.items():
            values[name] = _translate_keys(values[name], _invert_module_schema(module_schema))
        return values

    def build_artifact(self, stored_fields: dict[str, Any]) -> Artifact:
        """Return an instance. An attribute that `stored_fields` lacks gets its default."""
        arguments = {}
        for name, value in stored_fields.items():
            if name not in self.attributes:
                raise ValueError(f"the stored class {self.tag!r} has an unknown field {name!r}")
            arguments[self.attributes[name]] = value
        for name, module_schema in self.state_dicts.items():
            arguments[self.attributes[name]] = _translate_keys(stored_fields[name], module_schema)
        return self.artifact_class(**arguments)


class Schema:
    """The classes that a file can hold. Loading builds no others, so a file cannot run code."""

    def __init__(self, classes: Collection[ClassSchema]) -> None:
        _check_unique("tag", (entry.tag for entry in classes))
        _check_unique("class", (entry.artifact_class for entry in classes))
        self.entries_by_tag = {entry.tag: entry for entry in classes}
        self.entries_by_class = {entry.artifact_class: entry for entry in classes}

    def get_by_tag(self, tag: str) -> ClassSchema:
        """Return the entry of the stored class `tag`, or raise `ValueError`."""
        if tag not in self.entries_by_tag:
            raise ValueError(f"the stored class {tag!r} is unknown")
        return self.entries_by_tag[tag]

    def get_by_instance(self, artifact: Artifact) -> ClassSchema:
        """Return the entry of the class of `artifact`, or raise `TypeError`."""
        if type(artifact) not in self.entries_by_class:
            raise TypeError(f"cannot store {type(artifact)}: the schema has no entry for it")
        return self.entries_by_class[type(artifact)]


def _build_default_schema() -> Schema:
    """Return a schema of every imported `Artifact` class, under its Python names."""
    classes = []
    for tag, artifact_class in _CLASSES.copy().items():
        attributes = {attribute.name: attribute.name for attribute in fields(artifact_class)}
        classes.append(ClassSchema(tag, artifact_class, attributes))
    return Schema(classes)


def _check_unique(kind: str, values: Iterable[Any]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"the schema has a duplicate {kind}: {value!r}")


def _split_entry(entry: str | tuple[str, ModuleSchema]) -> tuple[str, ModuleSchema]:
    return (entry, {}) if isinstance(entry, str) else entry


def _invert_module_schema(module_schema: ModuleSchema) -> ModuleSchema:
    _check_unique("module attribute", (_split_entry(entry)[0] for entry in module_schema.values()))
    inverse: ModuleSchema = {}
    for stored_name, entry in module_schema.items():
        attribute, submodule_schema = _split_entry(entry)
        inverse[attribute] = (stored_name, _invert_module_schema(submodule_schema))
    return inverse


def _translate_keys(weights: dict[str, Tensor], module_schema: ModuleSchema) -> dict[str, Tensor]:
    return {_translate_key(key, module_schema): weights[key] for key in weights}


def _translate_key(key: str, module_schema: ModuleSchema) -> str:
    """Return the `state_dict` key with each segment renamed according to `module_schema`."""
    segments = []
    for segment in key.split("."):
        if segment.isdigit():
            segments.append(segment)
        elif segment in module_schema:
            name, module_schema = _split_entry(module_schema[segment])
            segments.append(name)
        else:
            raise ValueError(f"the schema has no entry for {segment!r} in the weight key {key!r}")
    return ".".join(segments)


def _encode_layout(value: Any, tensors: dict[str, Tensor], schema: Schema) -> Any:
    """Return `value` as a JSON tree that refers to its arrays by name; add them to `tensors`."""

    def encode_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor | np.ndarray):
            return leaf
        name = str(len(tensors))
        tensors[name] = torch.as_tensor(leaf).contiguous()
        return {"tensor" if isinstance(leaf, Tensor) else "array": name}

    def encode_dict(items: dict[str, Any]) -> Any:
        return {"dict": items}

    def encode_artifact(artifact: Artifact, stored_fields: dict[str, Any]) -> Any:
        return {"class": schema.get_by_instance(artifact).tag, "fields": encode_dict(stored_fields)}

    return map_leaves(
        encode_leaf,
        value,
        get_children=lambda artifact: schema.get_by_instance(artifact).get_stored_fields(artifact),
        build_dataclass=encode_artifact,
        build_dict=encode_dict,
    )


def compute_content_digest(value: Any, schema: Schema) -> str:
    """Return a digest of the stored form of `value`, which is independent of Python names."""
    tensors: dict[str, Tensor] = {}
    layout = _encode_layout(value, tensors, schema)
    return compute_digest(layout, *(tensor.numpy() for tensor in tensors.values()))


def _compute_checksum(layout: str, tensors: dict[str, Tensor]) -> str:
    """Return a digest of `layout` and of each tensor's 64-bit word sum, to detect corruption.

    This is the only pass over a memory-mapped artifact. A sum runs at memory bandwidth, whereas
    `zlib.crc32` is several times slower.
    """
    sums = []
    for name in sorted(tensors):
        data = tensors[name].numpy().reshape(-1).view(np.uint8)
        words, trailing_bytes = np.split(data, [len(data) // 8 * 8])
        sums.append([int(words.view("<u8").sum()), trailing_bytes.tolist(), *tensors[name].shape])
    return compute_digest(layout, sums)


def save_artifact(artifact: Artifact, path: Path, schema: Schema | None = None) -> None:
    """Write `artifact` to `path`.

    Without `schema`, the file holds Python names, so renaming a class or a field invalidates it.
    """
    tensors: dict[str, Tensor] = {}
    layout = json.dumps(_encode_layout(artifact, tensors, schema or _build_default_schema()))
    storage_counts = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    for name, tensor in tensors.items():
        if storage_counts[tensor.untyped_storage().data_ptr()] > 1:
            tensors[name] = tensor.clone()  # safetensors rejects tensors with a common storage.
    metadata = {"layout": layout, "checksum": _compute_checksum(layout, tensors)}
    path.touch()
    # Record the mode that the umask gives: safetensors replaces the file with one of mode 0600.
    mode = path.stat().st_mode
    safetensors.torch.save_file(tensors, path, metadata)
    _sort_metadata(path)
    path.chmod(mode)


def _sort_metadata(path: Path) -> None:
    """Make the file reproducible: safetensors writes the metadata's keys in random order."""
    with path.open("r+b") as file:
        header_size = int.from_bytes(file.read(HEADER_SIZE_BYTES), "little")
        header = json.loads(file.read(header_size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(HEADER_SIZE_BYTES)
        file.write(json.dumps(header, separators=(",", ":")).encode().ljust(header_size))


def has_layout(path: Path) -> bool:
    """Return whether `path` is a readable safetensors file with an artifact's "layout" key."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "layout" in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def load_artifact(
    path: Path, schema: Schema | None = None, *, is_memory_mapped: bool = True
) -> Any:
    """Return the artifact that `save_artifact` wrote to `path` with the same `schema`.

    Its arrays are memory-mapped by default, and otherwise copied into memory. Raise `ValueError` if
    the checksum does not match, or if `schema` lacks a stored class or field.
    """
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
    if _compute_checksum(metadata["layout"], tensors) != metadata["checksum"]:
        raise ValueError(f"{path.name} does not match its checksum")
    if not is_memory_mapped:
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    schema = schema or _build_default_schema()

    def decode_value(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return tensors[name]
            case {"array": name}:
                return tensors[name].numpy()
            case {"class": tag, "fields": stored_fields}:
                return schema.get_by_tag(tag).build_artifact(decode_value(stored_fields))
            case {"dict": items}:
                return {key: decode_value(item) for key, item in items.items()}
            case list():
                return [decode_value(item) for item in value]
        return value

    return decode_value(json.loads(metadata["layout"]))
