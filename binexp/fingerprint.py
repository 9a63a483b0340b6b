"""Fingerprints of the source code that computes a result, which detect stale runs and caches.

A fingerprint digests the syntax trees of some modules and of all the binexp code that they import.
It ignores comments, docstrings, formatting and help texts.
"""

import ast
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from binexp.exceptions import InputError

PACKAGE_DIRECTORY = Path(__file__).parent
# In these modules, and in every `__init__`, only the top-level names that are used count.
DECLARATIONS = {f"binexp.{name}" for name in ("exceptions", "fields", "options", "records")}
# These build tasks and records. Their imports are not followed: a task names its own modules.
PLANNERS = {f"binexp.sweep.{name}" for name in ("datasets", "entries", "runs")}
# These dicts are excluded, because the selected class is an argument of its task.
REGISTRIES = {"binexp.binarizers.BINARIZERS", "binexp.encoders.EMBEDDERS"}
IGNORED_FIELDS = {"ctx", "kind", "type_comment"}
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Unit(NamedTuple):
    """The unit of fingerprinting: a module, or one of its top-level statements."""

    digest: str
    names: list[str]  # the names that it binds; if empty, every use of its module includes it
    references: list[str]  # the qualified names that it imports or reads


def parse_units(source: bytes, module: str, package: str, *, by_statement: bool) -> list[Unit]:
    """Return one unit for `module`, or with `by_statement` one for each top-level statement."""
    try:
        statements = list(_split_imports(ast.parse(source).body))
    except SyntaxError:  # the module cannot be imported, but the others can
        return [Unit(_hash_value(source), [], [])]
    if not by_statement:
        imports = {name for node in statements for name in _find_imports(node, package)}
        return [Unit(_hash_value(_normalize(statements)), [], sorted(imports))]
    units = []
    for node in statements:
        references = {f"{module}.{name}" for name in _find_variables(node, ast.Load)}
        references.update(_find_imports(node, package))
        units.append(Unit(_hash_value(_normalize(node)), _find_bindings(node), sorted(references)))
    return units


def _hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _split_imports(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in statements:
        if isinstance(node, ast.ImportFrom):
            yield from (ast.ImportFrom(node.module, [name], node.level) for name in node.names)
        elif not _is_no_op(node):
            yield node


def _find_imports(statement: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}".removesuffix(".*") for alias in node.names)


def _find_variables(statement: ast.AST, context: type) -> list[str]:
    variables = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [variable.id for variable in variables if isinstance(variable.ctx, context)]


def _find_bindings(statement: ast.AST) -> list[str]:
    """Return the names that `statement` binds, or none if it may have other effects."""
    if isinstance(statement, DEFINITIONS):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        aliases = (alias.asname or alias.name.partition(".")[0] for alias in statement.names)
        return [name for name in aliases if name != "*"]
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return [name for target in targets for name in _find_variables(target, ast.Store)]
    if isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING":
        return [name for node in statement.body for name in _find_bindings(node)]
    return []


def _is_no_op(node: object) -> bool:
    """Whether `node` is `pass`, a docstring or another bare constant."""
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant or isinstance(node, ast.Pass)


def _normalize(node: Any) -> Any:
    """Return `node` as nested lists that are the same in every Python version.

    `ast.dump` is not: versions add empty fields, and differ in the empty parts of f-strings.
    """
    match node:
        case list():
            return [_normalize(item) for item in node if not _is_no_op(item)]
        case ast.Constant(value):
            return [value]
        case ast.JoinedStr(values):
            return ["JoinedStr", [value for value in _normalize(values) if value != [""]]]
        case ast.Call(ast.Name("option"), arguments, keywords):  # without its help text
            attributes = [keyword for keyword in keywords if keyword.arg != "help"]
            return ["option", _normalize(arguments[:1]), _normalize(attributes)]
        case ast.AST():
            names = sorted(set(node._fields) - IGNORED_FIELDS)
            fields = [(name, _normalize(getattr(node, name))) for name in names]
            return [type(node).__name__, [(name, value) for name, value in fields if value]]
    return node


class SourceTree:
    """The package's source files, as they were when this object was created."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.sources: dict[str, bytes] = {}  # by module
        self.packages: set[str] = set()
        for parent, subdirectories, file_names in os.walk(directory):
            subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
            package = ".".join(["binexp", *Path(parent).relative_to(directory).parts])
            self.packages.add(package)
            for stem, _, suffix in (name.partition(".") for name in file_names):
                if stem and suffix == "py":
                    source = Path(parent, f"{stem}.py").read_bytes().replace(b"\r\n", b"\n")
                    self.sources[f"{package}.{stem}".removesuffix(".__init__")] = source

    def compute_fingerprint(self, modules: Iterable[str]) -> str:
        """Digest `modules` and all code of the package that they reach."""
        reached: set[tuple[str, int]] = set()
        pending = set(modules)
        visited = set(REGISTRIES)
        while pending := pending - visited:
            visited |= pending
            units = {unit for reference in pending for unit in self._find_units(reference)}
            reached |= units
            followed = (
                self._units[module][index] for module, index in units if module not in PLANNERS
            )
            pending = {reference for unit in followed for reference in unit.references}
        return _hash_bytes(
            f"{module} {self._units[module][index].digest}".encode()
            for module, index in sorted(reached)
        )

    def _find_units(self, reference: str) -> list[tuple[str, int]]:
        """Return the module and index of each unit that importing `reference` depends on."""
        if reference in self.packages:  # its submodules are its attributes
            modules = [
                module for module in self.sources if f"{module}.".startswith(f"{reference}.")
            ]
        else:
            modules = [reference] if reference in self.sources else []
        units = [(module, index) for module in modules for index in range(len(self._units[module]))]
        while "." in reference:
            reference, _, name = reference.rpartition(".")
            for index, unit in enumerate(self._units.get(reference, [])):
                if name in unit.names or not unit.names:
                    units.append((reference, index))
        return units

    @cached_property
    def _units(self) -> dict[str, list[Unit]]:
        """The units by module, cached on disk because parsing takes longer than `binexp table`."""
        path = _get_cache_path(self.directory)
        parser_digest = _hash_bytes([self.sources[__name__]]).encode()
        keys = {
            module: _hash_bytes([parser_digest, module.encode(), source])
            for module, source in self.sources.items()
        }
        cached = {}
        with suppress(OSError, ValueError):
            cached = json.loads(path.read_bytes())
        current = {
            key: cached[key] if key in cached else self._parse(module)
            for module, key in keys.items()
        }
        if current.keys() != cached.keys():
            with suppress(OSError):  # a partial file is invalid JSON, and is replaced next time
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(current))
        return {module: [Unit(*unit) for unit in current[key]] for module, key in keys.items()}

    def _parse(self, module: str) -> list[Unit]:
        is_package = module in self.packages
        package = module if is_package else module.rpartition(".")[0]
        by_statement = is_package or module in DECLARATIONS
        return parse_units(self.sources[module], module, package, by_statement=by_statement)


def _hash_bytes(chunks: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(chunks)).hexdigest()[:16]


def _get_cache_path(directory: Path) -> Path:
    if os.access(directory, os.W_OK):
        return directory / "__pycache__" / "fingerprints.json"
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(user_cache, "binexp", "fingerprints.json")


# Read when the package is imported, so a later edit is not attributed to the code that runs.
IMPORTED_SOURCE = SourceTree(PACKAGE_DIRECTORY)


def get_reference(definition: Any) -> str:
    """Return the name under which `fingerprint` covers a function or a class."""
    module = definition.__module__
    return f"{module}.{definition.__name__}" if module in DECLARATIONS else module


@cache
def compute_fingerprint(modules: tuple[str, ...]) -> str:
    """Digest `modules` and the binexp code that they import, without comments and formatting."""
    return IMPORTED_SOURCE.compute_fingerprint(modules)


@cache
def compute_package_fingerprint() -> str:
    """Digest all of binexp's source, so that two installations can be compared."""
    return _hash_bytes(
        name.encode() + source for name, source in sorted(IMPORTED_SOURCE.sources.items())
    )


def check_source_unchanged(modules: Iterable[str]) -> None:
    """Raise `InputError` if `modules` were edited since import: either version may be loaded."""
    on_disk = SourceTree(IMPORTED_SOURCE.directory)
    if on_disk.sources == IMPORTED_SOURCE.sources:
        return
    modules = tuple(modules)
    if on_disk.compute_fingerprint(modules) != compute_fingerprint(modules):
        raise InputError("binexp's source changed after this process imported it; restart Python")
