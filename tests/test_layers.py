"""Each top-level module or package imports only those in lower layers."""

import ast
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "binexp"
# Each string is one layer, from the lowest to the highest.
FOUNDATION_LAYERS = [
    "exceptions records",
    "fields fingerprint utils",
    "options",
    "metric_specs paths",
]
NUMERICAL_LAYERS = [
    "core",
    "codes data",
    "neighbors",
    "metrics",
    "nn",
    "binarizers encoders",
    "heads",
    "bundle stages",
]
RESULT_LAYERS = ["ledger", "analysis", "report"]
INTERFACE_LAYERS = ["sweep", "api cli estimator", "__init__ __main__"]
COMPONENTS = sorted(
    {
        Path(path.relative_to(PACKAGE_DIRECTORY).parts[0]).stem
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }
)


def get_levels(layers):
    return {component: level for level, layer in enumerate(layers) for component in layer.split()}


def find_imports(component):
    """Yield each name that `component` imports, split at its dots."""
    paths = [
        *PACKAGE_DIRECTORY.glob(f"{component}.py"),
        *PACKAGE_DIRECTORY.glob(f"{component}/**/*.py"),
    ]
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


def find_dependencies(component):
    imported = {name[1] for name in find_imports(component) if name[0] == "binexp" and name[1:]}
    return imported - {component}


@pytest.mark.parametrize("component", COMPONENTS)
def test_component_imports_only_lower_layers(component):
    if component in RESULT_LAYERS:
        levels = get_levels(FOUNDATION_LAYERS + RESULT_LAYERS)
    else:
        levels = get_levels(FOUNDATION_LAYERS + NUMERICAL_LAYERS + RESULT_LAYERS + INTERFACE_LAYERS)

    allowed = {name for name, level in levels.items() if level < levels[component]}

    assert find_dependencies(component) <= allowed


def test_binarizers_do_not_import_datasets():
    assert "data" not in find_dependencies("binarizers")


def test_sweep_does_not_import_report():
    assert "report" not in find_dependencies("sweep")


@pytest.mark.parametrize(
    ("library", "expected"),
    [
        ("sqlalchemy", {"ledger"}),
        ("sqlite3", {"ledger"}),
        ("typer", {"cli"}),
        ("matplotlib", {"report"}),
        ("torch", {*get_levels(NUMERICAL_LAYERS), "sweep", "estimator"}),
    ],
)
def test_library_is_imported_only_by_expected_components(library, expected):
    actual = {
        component
        for component in COMPONENTS
        if any(name[0] == library for name in find_imports(component))
    }

    assert actual == expected
