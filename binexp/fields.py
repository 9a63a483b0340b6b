"""Declaration, parsing and validation of options."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from numbers import Integral
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from binexp.exceptions import InputError, make_unknown_name_error

OptionGroup = TypeVar("OptionGroup")
BOOLEAN_STRINGS = {"true": True, "yes": True, "on": True, "1": True}
BOOLEAN_STRINGS |= {"false": False, "no": False, "off": False, "0": False}


def option(default: Any, help: str, **attributes: Any) -> Any:
    """Declare a dataclass field as an option, which is also a YAML key and a `--set` key.

    Parameters
    ----------
    default
        The default value. The field's annotation gives the type.
    help
        One sentence for `--help` and the option reference.
    **attributes
        Other attributes of `OptionSpec`, such as `low`, `high` or `choices`.
    """
    return field(default=default, metadata={"help": help, **attributes})


@dataclass(frozen=True)
class OptionSpec:
    """The declaration of one option."""

    name: str
    kind: type  # of the value, or of each item of a list
    default: Any
    help: str
    is_list: bool  # a comma separates its items instead of making a grid
    is_mapping: bool = False  # KEY=VALUE items form one value instead of a grid
    flag: str | None = None  # the metavar of its flag; "" for a switch, None for no flag
    low: float | None = None  # inclusive
    high: float | None = None  # inclusive
    choices: tuple[str, ...] = ()
    only_if: tuple[Any, ...] = ()  # (NAME, *VALUES): active only if option NAME is in VALUES
    key_default: Any = None  # the value that run keys omit; an unset option is always omitted
    is_path: bool = False  # it can name files, whose content replaces it in run keys
    requires_target: bool = False  # setting it is an error if the data has no target
    show_in_title: bool = True  # a dataset's title lists it as NAME=VALUE, unless at its default

    def applies_to(self, group: Any) -> bool:
        """Return whether the options in `group` satisfy `only_if`."""
        if not self.only_if:
            return True
        name, *enabling_values = self.only_if
        return getattr(group, name) in enabling_values

    def validate(self, value: object) -> Any:
        """Return one value, or one list item, as `kind`. Raise `InputError` if it is invalid."""
        if isinstance(value, bool):
            if self.kind is bool:
                return value
        elif self.kind in (int, float) and isinstance(value, Integral | float):
            try:
                number = float(value)
            except OverflowError:
                number = math.inf
            return self._validate_number(number, value)
        # Text, or a value whose text defines it: a Path, a class label 1, or a float32 0.1.
        return self.parse(str(value))

    def parse(self, text: str) -> Any:
        """Parse `text` as one value or list item. Raise `InputError` if it is invalid."""
        text = text.strip()
        if self.kind is bool:
            if text.lower() not in BOOLEAN_STRINGS:
                raise InputError(f"{self.name} takes true or false, not {text!r}")
            return BOOLEAN_STRINGS[text.lower()]
        if self.kind in (int, float):
            return self._validate_number(_parse_number(text), text)
        if not text:
            raise InputError(f"{self.name} has an empty value")
        if self.choices and text.lower() not in self.choices:
            raise make_unknown_name_error(self.name, text, self.choices)
        return text.lower() if self.choices else text

    def _validate_number(self, number: float, original: object) -> float:
        """Check the type and range of `number`. Error messages quote `original`."""
        if not math.isfinite(number) or (self.kind is int and not number.is_integer()):
            expected = "an integer" if self.kind is int else "a number"
            raise InputError(f"{self.name} takes {expected}, not {str(original)!r}")
        if self.low is not None and number < self.low:
            raise InputError(f"{self.name} must be at least {self.low:,}, not {original}")
        if self.high is not None and number > self.high:
            raise InputError(f"{self.name} must be at most {self.high:,}, not {original}")
        return self.kind(number + 0.0)  # -0.0 becomes 0.0


def _parse_number(text: str) -> float:
    """Parse a decimal or a ratio such as `1/4`. Return NaN if `text` is neither."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        return math.nan


def get_option_specs(group: type, prefix: str = "") -> dict[str, OptionSpec]:
    """Return the options of the dataclass `group`, keyed by `prefix` plus the field name."""
    return _get_option_specs(group, prefix)  # mypy rejects a class as an argument of `cache`


@cache
def _get_option_specs(group: type, prefix: str) -> dict[str, OptionSpec]:
    annotations = get_type_hints(group)
    specs = {}
    for group_field in fields(group):
        if not group_field.metadata or group_field.default is MISSING:
            continue
        annotation = annotations[group_field.name]
        name = prefix + group_field.name
        specs[name] = OptionSpec(
            name=name,
            kind=(get_args(annotation) or [annotation])[0],
            default=group_field.default,
            is_list=get_origin(annotation) is tuple,
            **group_field.metadata,
        )
    return specs


def build_options(
    group: type[OptionGroup], values: Mapping[str, Any], prefix: str = "", **other_fields: Any
) -> OptionGroup:
    """Instantiate `group` from the entries of `values` that name its options, after `prefix`.

    An inactive option (see `OptionSpec.only_if`) keeps its default. `other_fields` are passed to
    the constructor unchanged.
    """
    arguments = {}
    for name in get_option_specs(group, prefix).keys() & values.keys():
        value = values[name]
        arguments[name.removeprefix(prefix)] = tuple(value) if isinstance(value, list) else value
    unfiltered = group(**arguments, **other_fields)
    specs = get_option_specs(group)
    active_arguments = {
        name: value for name, value in arguments.items() if specs[name].applies_to(unfiltered)
    }
    return group(**active_arguments, **other_fields)


def options_to_dict(options: Any, prefix: str = "") -> dict[str, Any]:
    """Return the JSON values of `options` by prefixed name, omitting unset and inactive ones."""
    values = {}
    for name, spec in get_option_specs(type(options), prefix).items():
        value = getattr(options, name.removeprefix(prefix))
        if value not in (None, ()) and spec.applies_to(options):
            values[name] = list(value) if spec.is_list else value
    return values
