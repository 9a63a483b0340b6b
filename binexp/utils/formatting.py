"""Formatting and escaping of values for messages, tables and spreadsheets."""

import re
from typing import Any

# A spreadsheet evaluates a cell that matches FORMULA_PATTERN, which is harmless only if it also
# matches SIGNED_NUMBER_PATTERN. Both are valid for `re` and for Arrow's RE2.
FORMULA_PATTERN = "^(\\s*[-=+@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])"
SIGNED_NUMBER_PATTERN = r"^[+-][0-9]+(\.[0-9]+)?$"
FORMULA_ESCAPE = "'"


def escape_formula(text: str) -> str:
    """Prefix `text` with `FORMULA_ESCAPE` if a spreadsheet would evaluate it as a formula."""
    if re.match(FORMULA_PATTERN, text) and not re.fullmatch(SIGNED_NUMBER_PATTERN, text):
        return FORMULA_ESCAPE + text
    return text


def escape_control_characters(text: str) -> str:
    """Replace the nonprintable characters of `text` with backslash escapes."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def format_value(value: Any) -> str:
    """Format an option's `value` as it is typed on the command line: 1e-4, true or a,b."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return ",".join(map(format_value, value))
    if isinstance(value, float):
        if 0 < abs(value) < 0.01:
            digit_count = len(repr(value).partition("e")[0].lstrip("-0.").replace(".", ""))
            return f"{value:.{digit_count - 1}e}".replace("e-0", "e-")
        return repr(value).removesuffix(".0")
    return str(value)


def format_option(name: str, value: Any) -> str:
    """Format an option as `name=value`, or a shared boolean option as `name` or `no name`."""
    if isinstance(value, bool) and "." not in name:
        return ("" if value else "no ") + name.replace("_", " ")
    return f"{name}={format_value(value)}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
