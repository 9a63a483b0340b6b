"""Parameter grids: parsing them from flags or Python values, and expanding them to configs."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from binexp.exceptions import InputError, make_unknown_name_error
from binexp.fields import OptionSpec, get_option_specs
from binexp.options import SHARED_OPTIONS

MAX_CONFIG_COUNT = 100_000

ParameterGrid = dict[str, list[Any]]  # the values of each option, by option name
Config = dict[str, Any]  # one point of a grid: a value for each option, by option name


def get_method_option_specs() -> dict[str, dict[str, OptionSpec]]:
    """Return the options of each binarizer and encoder component, by its name. Imports torch."""
    from binexp.binarizers import BINARIZERS
    from binexp.encoders.config import ENCODER_COMPONENTS

    return {
        name: get_option_specs(option_class, f"{name}.")
        for name, option_class in (ENCODER_COMPONENTS | BINARIZERS).items()
    }


def get_all_option_specs() -> dict[str, OptionSpec]:
    """Return the shared and the method-specific options, by option name. Imports torch."""
    option_specs = dict(SHARED_OPTIONS)
    for method_specs in get_method_option_specs().values():
        option_specs |= method_specs
    return option_specs


def find_option(name: str) -> OptionSpec:
    """Return the option `name`, which may use hyphens for underscores, or raise `InputError`."""
    prefix, dot, field_name = name.strip().rpartition(".")
    name = prefix + dot + field_name.replace("-", "_")  # a method's name keeps its hyphen
    if option := SHARED_OPTIONS.get(name) or get_all_option_specs().get(name):
        return option
    raise make_unknown_name_error("option", name, get_all_option_specs())


def split_commas(text: str) -> list[str]:
    r"""Split `text` at commas. The escape sequence `\,` is a literal comma."""
    return [item.replace("\\,", ",") for item in re.split(r"(?<!\\),", text)]


def parse_values(option: OptionSpec, values: Sequence[object]) -> list[Any]:
    """Validate the text or typed `values` of one grid axis, and remove duplicates.

    For a list or mapping option, `values` are the items of a single value.
    """
    if option.is_list:
        items = [value for value in values if not isinstance(value, str) or value.strip()]
        return [tuple(dict.fromkeys(map(option.validate, items)))]
    if not values:
        raise InputError(f"{option.name} has no values")
    if option.is_mapping and any("=" in str(value) for value in values):
        values = [",".join(map(str, values))]
    return list(dict.fromkeys(map(option.validate, values)))


def parse_grid(option_texts: Sequence[tuple[str, str]]) -> ParameterGrid:
    """Build a grid from command-line (name, text) pairs. A repeated name accumulates values."""
    texts_by_option: dict[OptionSpec, list[str]] = {}
    for name, text in option_texts:
        texts_by_option.setdefault(find_option(name), []).extend(split_commas(text))
    return {option.name: parse_values(option, texts) for option, texts in texts_by_option.items()}


def make_grid(values: Mapping[str, Any]) -> ParameterGrid:
    """Build a grid from Python `values` by option name. None leaves an option unset."""
    grid = {}
    for name, value in values.items():
        if value is None:
            continue
        if isinstance(value, Mapping):
            axis_values = [f"{key}={item}" for key, item in value.items()]
        elif isinstance(value, Iterable) and not isinstance(value, str):
            axis_values = list(value)
        else:
            axis_values = [value]
        option = find_option(name)
        grid[option.name] = parse_values(option, axis_values)
    return grid


def expand_grids(grids: Sequence[Mapping[str, list[Any]]]) -> Iterator[Config]:
    """Yield the Cartesian product of each grid in turn. The last option varies fastest."""
    for grid in grids:
        for values in itertools.product(*grid.values()):
            yield dict(zip(grid, values, strict=True))


def count_configs(grid: ParameterGrid) -> int:
    return math.prod(map(len, grid.values()))


def check_config_count(config_count: int) -> None:
    if config_count > MAX_CONFIG_COUNT:
        raise InputError(
            f"the grid has {config_count:,} combinations; the limit is {MAX_CONFIG_COUNT:,}"
        )
