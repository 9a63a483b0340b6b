import itertools
import json
import random
from pathlib import Path

import yaml

from binexp.options import SHARED_OPTIONS
from binexp.sweep.experiment import read_experiment
from binexp.sweep.grid import expand_grids, parse_grid
from binexp.utils.formatting import format_value
from tests.fuzzing import TRIAL_COUNT, assert_raises_only_input_errors

EXPERIMENT_PATH = Path("study.yaml")


def test_parse_grid_handles_escaped_comma_and_repeated_flag():
    grid = parse_grid([("target", r"a\,b"), ("seed", "1,2"), ("seed", "2,3")])

    assert grid == {"target": ["a,b"], "seed": [1, 2, 3]}


def sample_value(option, rng):
    if option.choices:
        return rng.choice(option.choices)
    if option.kind is str:
        return "".join(rng.choices("no01,:#é", k=3))
    if option.kind is bool:
        return rng.random() < 0.5
    return option.kind(rng.uniform(option.low, min(option.high or 1e4, 1e4)))


def sample_grid(rng):
    """Return a grid of 3 scalar options, each with up to 3 distinct values."""
    scalar_options = [option for option in SHARED_OPTIONS.values() if not option.is_list]
    grid = {}
    for option in rng.sample(scalar_options, 3):
        values = [sample_value(option, rng) for _ in range(3)]
        grid[option.name] = list(dict.fromkeys(values))
    return grid


def format_flag_values(values):
    return ",".join(format_value(value).replace(",", "\\,") for value in values)


def test_grid_round_trips_and_expands_to_cartesian_product():
    rng = random.Random(0)
    for _ in range(TRIAL_COUNT):
        grid = sample_grid(rng)
        flags = [(name, format_flag_values(values)) for name, values in grid.items()]
        serialize = rng.choice([json.dumps, yaml.safe_dump])
        EXPERIMENT_PATH.write_text(serialize({"grid": grid}))

        assert parse_grid(flags) == grid
        assert read_experiment(EXPERIMENT_PATH).grid == grid
        expected = list(itertools.product(*grid.values()))
        assert [tuple(config.values()) for config in expand_grids([grid])] == expected


def test_parse_grid_raises_only_input_errors():
    def parse_flag(text):
        name, _, values = text.partition("=")
        return parse_grid([(name, values)])

    assert_raises_only_input_errors(parse_flag, "encoder.dropout=1/4,1e-3")


def test_read_experiment_raises_only_input_errors():
    def read_configs(text):
        EXPERIMENT_PATH.write_text(text)
        return read_experiment(EXPERIMENT_PATH).expand_configs({})

    assert_raises_only_input_errors(
        read_configs,
        "grid: &g {l1: [0, 1e-4], drop: [a]}\nrows:\n- {<<: *g, hashes: 8}\n"
        "expect: [{require: kept > 0}]",
    )
