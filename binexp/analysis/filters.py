"""Filter expressions such as `hashes >= 512 and method = lsh`.

They are parsed here and evaluated in Python, so user text never reaches SQL.
"""

import operator
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from binexp.exceptions import InputError, make_unknown_name_error
from binexp.fields import BOOLEAN_STRINGS

# Two-character operators come first, because `CONDITION_PATTERN` tries them in this order.
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
EQUALITIES = ("=", "==", "!=")
OPERAND_PATTERN = r"""("[^"]*"|'[^']*'|[^\s<>=!"']+)"""
CONDITION_PATTERN = re.compile(
    rf"\s*{OPERAND_PATTERN}\s*({'|'.join(COMPARISONS)})\s*{OPERAND_PATTERN}\s*"
)
CONNECTIVE_PATTERN = re.compile(r"(and|or)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Condition:
    """A comparison of one record field with a literal."""

    field: str
    comparison: str  # a key of `COMPARISONS`
    literal: str

    def matches(self, record: Mapping[str, Any]) -> bool:
        """Return whether `record` satisfies the condition.

        A missing value equals only `null`. A list equals each of its items. Neither `null` nor a
        list has an order, so ordering one raises `InputError`.
        """
        value = record.get(self.field)
        is_null_literal = self.literal.lower() == "null"
        if (is_null_literal or isinstance(value, list)) and self.comparison not in EQUALITIES:
            raise InputError(
                f"invalid condition {self.field} {self.comparison} {self.literal}: "
                "null and lists support only = and !="
            )
        if is_null_literal or value is None:
            is_equal = is_null_literal and value is None
        elif isinstance(value, list):
            is_equal = self.literal in value
        else:
            return COMPARISONS[self.comparison](value, self._parse_literal(value))
        return not is_equal if self.comparison == "!=" else is_equal

    def _parse_literal(self, value: Any) -> Any:
        """Convert `literal` to the type of the field's `value`."""
        try:
            if isinstance(value, bool):
                return BOOLEAN_STRINGS[self.literal.lower()]
            return self.literal if isinstance(value, str) else float(self.literal)
        except (KeyError, ValueError):
            expected_type = "true or false" if isinstance(value, bool) else "a number"
            raise InputError(
                f"{self.field} must be compared with {expected_type}, not {self.literal!r}"
            ) from None


@dataclass(frozen=True)
class Filter:
    """A parsed filter in disjunctive normal form: `and` binds tighter than `or`."""

    text: str
    conjunctions: list[list[Condition]]

    @property
    def field_names(self) -> list[str]:
        """The distinct fields that the filter reads, in order of appearance."""
        fields = [condition.field for conditions in self.conjunctions for condition in conditions]
        return list(dict.fromkeys(fields))

    def validate_fields(self, valid_names: Collection[str]) -> None:
        """Raise `InputError` if the filter reads a field that is not in `valid_names`."""
        for name in self.field_names:
            if name not in valid_names:
                raise make_unknown_name_error("field", name, valid_names)

    def matches(self, record: Mapping[str, Any]) -> bool:
        """Return whether `record` satisfies every condition of at least one conjunction."""
        return any(
            all(condition.matches(record) for condition in conditions)
            for conditions in self.conjunctions
        )


def parse_filter(text: str) -> Filter:
    """Parse `text`, or raise `InputError`. An empty `text` matches every record."""
    text = text.strip()
    conjunctions: list[list[Condition]] = [[]]
    position = 0
    while text:
        match = CONDITION_PATTERN.match(text, position)
        if not match:
            raise InputError(f"expected a condition such as `hashes >= 512` at {text[position:]!r}")
        field, comparison, literal = match.groups()
        conjunctions[-1].append(Condition(_strip_quotes(field), comparison, _strip_quotes(literal)))
        position = match.end()
        if position == len(text):
            break
        connective = CONNECTIVE_PATTERN.match(text, position)
        if not connective:
            raise InputError(f"expected `and` or `or` at {text[position:]!r}")
        if connective[1].lower() == "or":
            conjunctions.append([])
        position = connective.end()
    return Filter(text, conjunctions)


def _strip_quotes(operand: str) -> str:
    return operand[1:-1] if operand[0] in "'\"" else operand
