"""Experiments, and their YAML files.

A file is parsed to YAML nodes and not to Python values. Errors can then name a line, and each
scalar is typed by its option, so that YAML's rules do not misread `no` or `1e-4`.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import yaml

import binexp
from binexp.analysis.filters import Filter, parse_filter
from binexp.exceptions import InputError, make_unknown_name_error
from binexp.options import DATA_NAMES, SHARED_OPTIONS
from binexp.sweep.grid import (
    Config,
    ParameterGrid,
    check_config_count,
    count_configs,
    expand_grids,
    find_option,
    parse_values,
    split_commas,
)

AD_HOC_NAME = ""  # the experiment name of a sweep without a file, as in `binexp run`
EXPERIMENT_KEYS = ("name", "description", "grid", "datasets", "rows", "expect")
EXPECTATION_KEYS = ("where", "require")
MERGE_KEY = "<<"
MAX_FILE_BYTES = 1 << 20
MAX_NESTING_DEPTH = 16
MAX_VALUE_COUNT = 200_000  # after the expansion of aliases


@dataclass(frozen=True)
class Expectation:
    """An assertion on results: every run that matches `where` must match `require`."""

    where: Filter
    require: Filter


@dataclass(frozen=True)
class Experiment:
    """The definition of a sweep: every row on every dataset, crossed with `grid`.

    `dataset_grids`, `row_grids` and `expectations` are the YAML keys `datasets`, `rows` and
    `expect`. The methods take `overrides`, the options from flags or keyword arguments. In order
    of increasing precedence, an option comes from `grid`, the dataset, the row or `overrides`.
    """

    name: str
    description: str = ""
    grid: ParameterGrid = field(default_factory=dict)
    dataset_grids: list[ParameterGrid] = field(default_factory=lambda: [{}])
    row_grids: list[ParameterGrid] = field(default_factory=lambda: [{}])
    expectations: list[Expectation] = field(default_factory=list)

    def check_size(self, overrides: ParameterGrid) -> None:
        """Raise `InputError` if the experiment has more than `MAX_CONFIG_COUNT` configs."""
        check_config_count(sum(map(count_configs, self._merge_grids(overrides))))

    def expand_configs(self, overrides: ParameterGrid) -> list[Config]:
        """Return all configs, ordered by dataset and then by row."""
        self.check_size(overrides)
        return list(expand_grids(self._merge_grids(overrides)))

    def get_applicable_expectations(self, overrides: ParameterGrid) -> list[Expectation]:
        """Return `expectations`, or none if `overrides` changes the data that they describe."""
        return [] if DATA_NAMES & overrides.keys() else self.expectations

    def _merge_grids(self, overrides: ParameterGrid) -> list[ParameterGrid]:
        dataset_grids = [{}] if "data" in overrides else self.dataset_grids
        check_config_count(len(dataset_grids) * len(self.row_grids))
        return [
            self.grid | dataset_grid | row_grid | overrides
            for dataset_grid in dataset_grids
            for row_grid in self.row_grids
        ]


class _MappingItem(NamedTuple):
    key_node: yaml.Node
    value_node: yaml.Node


def read_experiment(path: Path) -> Experiment:
    """Read the experiment file at `path`, or else the bundled experiment of that name.

    Raise `InputError` if the file is missing, unreadable or invalid.
    """
    try:
        path = _resolve_experiment_path(path)
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} exceeds the limit of {MAX_FILE_BYTES:,} bytes")
        content = path.read_bytes()
        _check_document_limits(content)
        root_node = yaml.compose(content, Loader=yaml.CBaseLoader)
        return _parse_experiment(root_node, default_name=path.stem)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line_number}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"cannot read {path} as UTF-8 text: {error}") from None


def _find_bundled_experiments() -> dict[str, Path]:
    # `experiments/` is inside the package in a wheel, and next to it in a git clone.
    directory = Path(binexp.__file__).parent
    if not (directory / "experiments").is_dir():
        directory = directory.parent
    return {path.stem: path for path in sorted(directory.glob("experiments/*.yaml"))}


def _resolve_experiment_path(path: Path) -> Path:
    """Return `path` if it exists, or else the bundled file for NAME or experiments/NAME.yaml."""
    if path.exists() and not path.is_dir():
        return path
    bundled_paths = _find_bundled_experiments()
    name = path.stem
    if name in bundled_paths and path in (Path(name), Path("experiments", f"{name}.yaml")):
        return bundled_paths[name]
    candidates = [*map(str, path.parent.glob("*.y*ml")), *bundled_paths]
    raise make_unknown_name_error("experiment", str(path), candidates)


def _check_document_limits(content: bytes) -> None:
    """Reject deep nesting and exponential alias expansion, before any node is built."""
    value_count = 0
    value_counts_by_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # (anchor, `value_count` at its start)
    for event in yaml.parse(content, Loader=yaml.CBaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            # An alias of a collection that is still open is recursive, and expands without limit.
            value_counts_by_anchor[event.anchor] = MAX_VALUE_COUNT
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, initial_count = open_collections.pop()
            value_counts_by_anchor[anchor] = value_count - initial_count
        if isinstance(event, yaml.AliasEvent):
            value_count += value_counts_by_anchor.get(event.anchor, 1)
        else:
            value_count += 1
        if len(open_collections) > MAX_NESTING_DEPTH or value_count > MAX_VALUE_COUNT:
            limits = f"{MAX_NESTING_DEPTH} nesting levels and {MAX_VALUE_COUNT:,} values"
            raise _make_yaml_error(f"the file exceeds the limits of {limits}", event)


def _parse_experiment(root_node: yaml.Node | None, default_name: str) -> Experiment:
    if root_node is None:
        raise yaml.MarkedYAMLError(problem="the file is empty")
    nodes = _parse_fields(root_node, EXPERIMENT_KEYS)
    expectation_nodes = _get_list_items(nodes["expect"]) if "expect" in nodes else []
    return Experiment(
        name=_get_optional_text(nodes, "name") or default_name,
        description=_get_optional_text(nodes, "description").strip(),
        grid=_parse_grid(nodes["grid"]) if "grid" in nodes else {},
        dataset_grids=_parse_grid_list(nodes["datasets"]) if "datasets" in nodes else [{}],
        row_grids=_parse_grid_list(nodes["rows"]) if "rows" in nodes else [{}],
        expectations=[_parse_expectation(node) for node in expectation_nodes],
    )


def _parse_grid_list(node: yaml.Node) -> list[ParameterGrid]:
    item_nodes = _get_list_items(node)
    if not item_nodes:
        raise _make_yaml_error("the list is empty", node)
    return [_parse_grid(item_node) for item_node in item_nodes]


def _parse_grid(node: yaml.Node) -> ParameterGrid:
    grid: ParameterGrid = {}
    for name, (key_node, value_node) in _parse_mapping(node).items():
        with _locate_errors(key_node):
            option = find_option(name)
            if option.is_mapping and isinstance(value_node, yaml.MappingNode):
                items = _parse_mapping(value_node)
                texts = [f"{key}={_get_text(item.value_node)}" for key, item in items.items()]
            elif isinstance(value_node, yaml.SequenceNode):
                texts = [_get_text(item_node) for item_node in value_node.value]
            else:
                texts = split_commas(_get_text(value_node))
            if option.name in grid:
                raise InputError(f"duplicate key {option.name!r}")
            grid[option.name] = parse_values(option, texts)
    return grid


def _parse_expectation(node: yaml.Node) -> Expectation:
    nodes = _parse_fields(node, EXPECTATION_KEYS)
    if "require" not in nodes:
        raise _make_yaml_error("the expectation has no `require:` key", node)
    with _locate_errors(node):
        return Expectation(
            where=parse_filter(_get_optional_text(nodes, "where")),
            require=parse_filter(_get_text(nodes["require"])),
        )


def _parse_fields(node: yaml.Node, valid_keys: Collection[str]) -> dict[str, yaml.Node]:
    """Return the value nodes of a mapping by key, and reject keys outside `valid_keys`."""
    items = _parse_mapping(node)
    for key, item in items.items():
        if key in valid_keys:
            continue
        if key in SHARED_OPTIONS:
            message = f"the option {key!r} belongs under `grid:` or in an item of `rows:`"
        else:
            message = str(make_unknown_name_error("key", key, valid_keys))
        raise _make_yaml_error(message, item.key_node)
    return {key: item.value_node for key, item in items.items()}


def _parse_mapping(node: yaml.Node) -> dict[str, _MappingItem]:
    """Return the items of a mapping by key, including those that `<<` merges into it."""
    if not isinstance(node, yaml.MappingNode):
        raise _make_yaml_error("expected a mapping of `name: value` pairs", node)
    explicit_items: dict[str, _MappingItem] = {}
    for key_node, value_node in node.value:
        key = _get_text(key_node)
        if key in explicit_items:
            raise _make_yaml_error(f"duplicate key {key!r}", key_node)
        explicit_items[key] = _MappingItem(key_node, value_node)
    merged_items: dict[str, _MappingItem] = {}
    if merge_item := explicit_items.pop(MERGE_KEY, None):
        # Earlier mappings take precedence over later ones.
        for source_node in reversed(_get_list_items(merge_item.value_node)):
            merged_items |= _parse_mapping(source_node)
    return merged_items | explicit_items


def _get_text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _make_yaml_error("expected a single value, not a list or a mapping", node)
    return str(node.value)


def _get_optional_text(nodes: dict[str, yaml.Node], key: str) -> str:
    return _get_text(nodes[key]) if key in nodes else ""


def _get_list_items(node: yaml.Node) -> list[yaml.Node]:
    """Return the items of a sequence. Any other node is treated as a list of one item."""
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node]


def _make_yaml_error(message: str, location: yaml.Node | yaml.Event) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=location.start_mark)  # type: ignore[arg-type]


@contextmanager
def _locate_errors(node: yaml.Node) -> Iterator[None]:
    """Convert an `InputError` to a YAML error at the line of `node`."""
    try:
        yield
    except InputError as error:
        raise _make_yaml_error(str(error), node) from None
