"""Callers use only the binarizer interface, and the package imports no pipeline code."""

import ast
from pathlib import Path

import pytest

import binexp
from binexp.binarizers.base import Binarizer, FittedBinarizer

PACKAGE_DIRECTORY = Path(binexp.__file__).parent
BINARIZERS_DIRECTORY = PACKAGE_DIRECTORY / "binarizers"
PIPELINE_PACKAGES = ("bundle", "data", "encoders", "heads", "stages")


def find_class_names(base_class):
    """Return the names of `base_class` and all its subclasses."""
    return {base_class.__name__}.union(*map(find_class_names, base_class.__subclasses__()))


def find_type_checked_names(source):
    """Return the names in `source`'s `isinstance`, `issubclass`, class patterns and comparisons."""
    operands = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(ast.Name("isinstance" | "issubclass"), [_, classes]):
                operands.append(classes)
            case ast.MatchClass(pattern_class):
                operands.append(pattern_class)
            case ast.Compare(left, _, comparators):
                operands += [left, *comparators]
    nodes = [node for operand in operands for node in ast.walk(operand)]
    variable_names = {node.id for node in nodes if isinstance(node, ast.Name)}
    attribute_names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return variable_names | attribute_names


def find_imported_packages(source):
    """Return the names of the subpackages and top-level modules of binexp that `source` imports."""
    qualified_names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            qualified_names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            qualified_names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in qualified_names if name.startswith("binexp.")}


@pytest.mark.parametrize(
    "source",
    [
        "isinstance(model, int | Planes)",
        "issubclass(model, (int, planes.Planes))",
        "type(model) is Planes",
        "match model:\n  case Planes(): pass",
    ],
)
def test_find_type_checked_names_detects_each_syntax(source):
    assert "Planes" in find_type_checked_names(source)


def test_callers_do_not_dispatch_on_binarizer_classes():
    class_names = find_class_names(Binarizer) | find_class_names(FittedBinarizer)
    assert {"Trainable", "NestedBinarizer", "Planes", "ProductQuantizer"} <= class_names

    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        if not path.is_relative_to(BINARIZERS_DIRECTORY):
            assert not find_type_checked_names(path.read_bytes()) & class_names, path


def test_binarizers_import_no_pipeline_package():
    assert all((PACKAGE_DIRECTORY / name).is_dir() for name in PIPELINE_PACKAGES)

    imported_packages = set()
    for path in BINARIZERS_DIRECTORY.rglob("*.py"):
        imported_packages |= find_imported_packages(path.read_bytes())

    assert "codes" in imported_packages
    assert not imported_packages.intersection(PIPELINE_PACKAGES)
