"""Values in table cells and CSV files."""

import csv

import pyarrow as pa
import pytest

from binexp.bundle.streaming import write_table
from binexp.utils.formatting import escape_formula, format_value


@pytest.mark.parametrize("number", [0.0, 1e-4, 2.5e-5, 0.00123456789, 0.5, 60.0, 1e-12])
def test_format_value_round_trips_floats(number):
    assert float(format_value(number)) == number


def test_escape_formula_matches_escaping_of_predictions(tmp_path):
    formulas = ["=1+1", " @x", "-1+2", "\uff1d1", "\tx", "-1\n"]
    literals = ["-1", "+2.5", "a=b"]
    expected = [f"'{text}" for text in formulas] + literals
    path = tmp_path / "ids.csv"

    write_table([pa.table({"id": formulas + literals})], path)

    with path.open(encoding="utf-8", newline="") as file:
        assert [record["id"] for record in csv.DictReader(file)] == expected
    assert [escape_formula(text) for text in formulas + literals] == expected
