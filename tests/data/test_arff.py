"""The ARFF reader."""

from pathlib import Path

import pandas as pd
import pytest

from binexp.data.tables import read_table
from binexp.data.typed_table import TypedTable
from binexp.exceptions import InputError
from binexp.options import ReadOptions

STUDY_HEADER = """% A comment
@RELATION study
@attribute size REAL
@attribute 'the grade' {0,1,2}
@attribute note {x,'a, b'}
@attribute class {no,yes}

@data
"""
STUDY_LINES = [
    f"{i % 7}.5,{i % 3},{'?' if i % 9 else 'x'},{'yes' if i % 5 < 2 else 'no'}" for i in range(200)
]
STUDY_TEXT = STUDY_HEADER + "\n".join([*STUDY_LINES, "1.5, 2, 'a, b', no"]) + "\n"
ALL_TYPES_HEADER = """@relation r
@attribute region {NA,null,'?',EU}
@attribute code string
@attribute day date "dd/MM/yyyy'T'HH:mm"
@attribute size numeric
@data
"""


def read_all_types(lines):
    """Write `lines` below `ALL_TYPES_HEADER`, and return the typed values by column name."""
    Path("table.arff").write_text(ALL_TYPES_HEADER + "\n".join(lines))
    typed_table = TypedTable(read_table("table.arff", ReadOptions()), ReadOptions())
    return {name: typed_table.read_typed(name).to_pylist() for name in typed_table.column_names}


def test_arff_keeps_declared_categories_and_quoted_values(load_dataset):
    Path("study.arff").write_text(STUDY_TEXT)

    dataset = load_dataset("study.arff", target="class")

    column_kinds = {column.name: column.kind for column in dataset.columns}
    assert column_kinds == {"size": "number", "the grade": "category", "note": "category"}
    assert len(set(dataset.columns[2].keys)) == 3
    assert dataset.outcomes[0].values.sum() == 80


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STUDY_TEXT + "1,2\n", "line 210: 2 values for 4"),
        (STUDY_HEADER + "{0 1.5, 3 no}", "is sparse ARFF"),
        (STUDY_HEADER, "has no rows"),
        ("a,b\n1,2\n", "line 1: expected @data"),
    ],
    ids=["short row", "sparse", "empty", "csv"],
)
def test_malformed_arff_error_names_cause(load_dataset, text, message):
    Path("study.arff").write_text(text)

    with pytest.raises(InputError, match=message):
        load_dataset("study.arff", target="class")


def test_arff_instance_weights_become_row_weights(load_dataset):
    lines = [STUDY_LINES[0] + ", {7}", *STUDY_LINES[1:]]
    Path("study.arff").write_text(STUDY_HEADER + "\n".join(lines))

    dataset = load_dataset("study.arff", target="class", allow_outliers=("{weight}",))

    weights = dataset.outcomes[0].weights.numpy()[dataset.source_indices.argsort()]
    assert weights[0] == pytest.approx(7 * weights[1])
    assert "{weight}" not in [column.name for column in dataset.columns]


def test_arff_values_have_declared_types():
    lines = ["NA,007,01/02/2024T10:30,1", "null\t7\t?\t?", "'?', 7, ?, 2.5, {3}", "?,?,?,007"]

    assert read_all_types(lines) == {
        "region": ["NA", "null", "?", None],
        "code": ["007", "7", "7", None],
        "day": [pd.Timestamp("2024-02-01 10:30", tz="UTC"), None, None, None],
        "size": [1, None, 2.5, 7],
        "{weight}": [1, 1, 3, 1],
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("US,a,?,1", "line 7: 'US' is not a declared value"),
        ("EU,a,?,big", "'size' is numeric, but contains 'big'"),
    ],
)
def test_arff_value_that_violates_declaration_is_rejected(line, message):
    with pytest.raises(InputError, match=message):
        read_all_types([line])
