import random

import pytest

from binexp.analysis.filters import parse_filter
from binexp.exceptions import InputError
from tests.fuzzing import TRIAL_COUNT, assert_raises_only_input_errors

RECORD = {"hashes": 512, "method": "lsh", "l1": 1e-4, "bias": False, "kept": None, "probe": ["buy"]}
FIELD_NAMES = "abc"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hashes>=512 and method=lsh", True),
        ("l1 = 0.0001 and bias = no", True),
        ("hashes < 9 and l1 > 0 or method != 'a b'", True),
        ("hashes < 9 or l1 > 1", False),
        ("kept > 0", False),
        ("kept = null and probe = buy", True),
        ("kept != null or probe != buy", False),
        ("hashes != null and probe != click", True),
    ],
)
def test_filter_evaluates_conditions(text, expected):
    assert parse_filter(text).matches(RECORD) is expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hashes", "expected a condition such as .* at 'hashes'"),
        ("hashes > 1 and", "expected a condition such as .* at ''"),
        ("a = 1; DROP TABLE runs", "expected `and` or `or` at 'DROP TABLE runs'"),
        ("a = 1 b = 2", "expected `and` or `or` at 'b = 2'"),
    ],
)
def test_parse_filter_rejects_malformed_text(text, message):
    with pytest.raises(InputError, match=message):
        parse_filter(text)


def test_filter_rejects_literal_of_wrong_type():
    with pytest.raises(InputError, match="hashes must be compared with a number, not 'many'"):
        parse_filter("hashes > many").matches(RECORD)


@pytest.mark.parametrize("text", ["probe > buy", "probe <= buy", "kept < null", "hashes >= null"])
def test_filter_rejects_ordering_of_list_or_null(text):
    with pytest.raises(InputError, match=f"{text}: null and lists support only = and !="):
        parse_filter(text).matches(RECORD)


def sample_comparison(rng):
    name = rng.choice(FIELD_NAMES)
    padding = rng.choice(["", " "])
    operator = rng.choice(["<", "<=", "==", "!=", ">", ">="])
    return f"{name}{padding}{operator}{rng.randint(-2, 2)}"


def test_parse_filter_matches_python_semantics():
    rng = random.Random(0)
    for _ in range(TRIAL_COUNT):
        record = {name: rng.randint(-2, 2) for name in FIELD_NAMES}
        expression = sample_comparison(rng)
        for _ in range(rng.randint(0, 4)):
            expression += f" {rng.choice(['and', 'or'])} {sample_comparison(rng)}"

        assert parse_filter(expression).matches(record) == eval(expression, record.copy())


def test_parse_filter_raises_only_input_errors():
    def evaluate_filter(expression):
        return parse_filter(expression).matches({"a": 1, "b": "x", "c": [""], "d": True})

    assert_raises_only_input_errors(evaluate_filter, "a >= 1 and b = 'x' or c != y and d = no")
