import pandas as pd
import pyarrow as pa
import pytest

from binexp.data.parsing import is_number, parse_numbers


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(0.7)", -0.7),
        ("0.7-", -0.7),
        ("(12)", -12),
        ("($1,234.50)", -1234.5),
        ("$ (1,234.50)", -1234.5),
        ("(5%)", -0.05),
        ("\u22123", -3),
    ],
)
def test_parse_numbers_reads_negative_notations(text, expected):
    values = pa.array([text, "2.5", None])

    assert is_number(values).to_pylist() == [True, True, None]
    assert parse_numbers("price", values, "point").to_pylist() == [expected, 2.5, None]


@pytest.mark.parametrize("text", ["(-1)", "-1-", "(1, 2)", "(0, 5]", "()", "(a)", "1-2", "(1) (2)"])
def test_is_number_rejects_other_parentheses_and_hyphens(text):
    assert is_number(pa.array([text])).to_pylist() == [False]


def test_accounting_column_equals_signed_column(load_dataset, click_frame):
    balances = (click_frame.price - 1).round(2)
    texts = balances.map(lambda value: f"({-value})" if value < 0 else str(value))
    pd.DataFrame({"balance": texts, "click": click_frame.click}).to_csv("table.csv", index=False)

    dataset = load_dataset("table.csv", target="click")

    (column,) = dataset.columns
    assert column.numbers.tolist() == balances[dataset.source_indices].tolist()
