"""Parsing of experiment files, precedence of their options, and their expectations."""

from pathlib import Path

import pytest

from binexp.exceptions import InputError
from binexp.sweep.experiment import Experiment, read_experiment
from binexp.sweep.grid import parse_grid

REPOSITORY = Path(__file__).parents[2]
# Each anchor has two aliases of the previous one, so the last expands to 2 ** 41 values.
EXPONENTIAL_ALIASES = "a0: &a0 [1, 1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)
)


def write_and_read_experiment(text) -> Experiment:
    path = Path("study.yaml")
    path.write_text(text)
    return read_experiment(path)


def test_experiment_crosses_rows_with_grid_and_applies_overrides():
    experiment: Experiment = write_and_read_experiment(
        "grid: {l1: [0, 1e-4], bias: no, drop: [a, b], target: 010}\n"
        "rows:\n- &first {hashes: 8}\n- {<<: *first, l1: 1e-3}"
    )

    configs = experiment.expand_configs({})
    overridden_configs = experiment.expand_configs(parse_grid([("l1", "1,2")]))

    axis_values = [(config["hashes"], config["l1"]) for config in configs]
    assert axis_values == [(8, 0), (8, 1e-4), (8, 1e-3)]
    assert configs[0]["bias"] is False
    assert configs[0]["drop"] == ("a", "b")
    assert configs[0]["target"] == "010"
    assert {config["l1"] for config in overridden_configs} == {1, 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid:\n  hashs: 8", "line 2: unknown option 'hashs'; did you mean 'hashes'"),
        ("gird: {}", "did you mean 'grid'"),
        ("hashes: 8", "belongs under `grid:`"),
        ("grid:\n  l1: 0\n  l1: 1", "line 3: duplicate key 'l1'"),
        ("grid: {hashes: [8, many]}", "takes an integer, not 'many'"),
        ("grid: {hashes: [[8]]}", "expected a single value"),
        ("grid: {hashes: 8", r"study\.yaml, line \d"),
        ("expect: [{require: test_bss}]", "expected a condition"),
        ("", "the file is empty"),
        ("grid: &loop {<<: *loop}", "exceeds the limits"),
        pytest.param("grid: " + "[" * 100, "exceeds the limits", id="nesting"),
        pytest.param(EXPONENTIAL_ALIASES, "exceeds the limits", id="aliases"),
    ],
)
def test_read_experiment_reports_invalid_file(text, message):
    with pytest.raises(InputError, match=message):
        write_and_read_experiment(text)


@pytest.mark.parametrize("name", ["hashes", "experiments/hashes.yaml"])
def test_read_experiment_prefers_user_file_to_bundled_file(name):
    assert len(read_experiment(Path(name)).row_grids) == 11

    Path("experiments").mkdir()
    Path(name).write_text("grid: {hashes: 7}")

    assert read_experiment(Path(name)).grid == {"hashes": [7]}
    for invalid_name in ("hashs", "hashes.yaml", "user/hashes.yaml"):
        with pytest.raises(InputError, match="did you mean"):
            read_experiment(Path(invalid_name))


@pytest.mark.usefixtures("click_frame")
def test_expectations_are_checked_unless_data_is_overridden(run_cli):
    def run_sweep(expectation, *flags, status):
        grid = "grid: {data: log.csv, target: click, drop: buy}"
        Path("study.yaml").write_text(f"{grid}\nexpect: [{expectation}]")
        return run_cli("sweep study.yaml", *flags, status=status).stderr

    assert "did you mean 'test_bss'" in run_sweep("{require: test_bs > 0}", status=2)
    assert "expected" not in run_sweep("{require: test_bss > 0.1}", status=0)
    assert "expected `test_bss > 0.9`" in run_sweep("{require: test_bss > 0.9}", status=1)
    assert "no run matches" in run_sweep("{where: hashes = 7, require: kept > 0}", status=1)
    assert "not checked" in run_sweep("{require: test_bss > 0.9}", "--drop", "buy,day", status=0)


@pytest.mark.usefixtures("click_frame")
def test_hashes_experiment_runs_on_user_data(run_cli):
    experiment_path = REPOSITORY / "experiments/hashes.yaml"
    run_cli("sweep", experiment_path, "--data", "log.csv", "--target", "click")
    run_cli("run --data log.csv --target click --hashes 7")

    table_text = run_cli("table --experiment hashes").stdout.split("\n\n")[0]

    body_lines = table_text.splitlines()[4:]
    bit_counts = [line.split()[0] for line in body_lines]
    assert bit_counts == ["-", "128", "512", *["2048"] * 6, *["4096"] * 3]
    assert "l1=1e-4, no bias" in body_lines[-1]
