"""The flags that commands share, and the generation of flags from option declarations."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from binexp.exceptions import InputError
from binexp.fields import OptionSpec, get_option_specs
from binexp.options import DEFAULT_LEDGER_PATH

DEFAULT_LEDGER = Path(DEFAULT_LEDGER_PATH)
RUN_ID_HELP = "A run id, or a prefix of one."

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help=RUN_ID_HELP)]
LedgerFlag = Annotated[Path, typer.Option("--ledger", metavar="FILE", help="The ledger file.")]
FormatFlag = Annotated[
    str,
    typer.Option(
        "--format", metavar="NAME", help="Output format: text, md, csv, json, latex or html."
    ),
]
DataOverrideFlag = Annotated[
    str | None, typer.Option("--data", metavar="FILE", help="The new path of the run's data.")
]
LabelsOverrideFlag = Annotated[
    str | None, typer.Option("--labels", metavar="FILE", help="The new path of the run's labels.")
]
SetFlag = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set an option by its key; may be repeated."),
]

OptionTexts = list[tuple[str, str]]  # (option name, unparsed value) pairs
Command = Callable[..., None]


def make_path_overrides(data_path: str | None, labels_path: str | None) -> dict[str, str]:
    """Return the paths that are set, by option name."""
    paths = {"data": data_path, "labels": labels_path}
    return {name: path for name, path in paths.items() if path}


def add_option_flags(group_prefixes: Mapping[type, str]) -> Callable[[Command], Command]:
    """Return a decorator that expands a command's grouped parameters into flags.

    A parameter whose type is a dataclass becomes one flag for each field. The parameter
    `option_texts` becomes `--set` and the flags of the option groups in `group_prefixes`, which
    maps each class to the prefix of its option names. On each call, the values are regrouped.
    """
    option_annotations = {
        option.name: _make_flag_annotation(option, panel_title=group.__doc__ or "")
        for group, prefix in group_prefixes.items()
        for option in get_option_specs(group, prefix).values()
        if option.flag is not None
    }
    option_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in (option_annotations | {"assignments": SetFlag}).items()
    ]

    def decorate_command(command: Command) -> Command:
        parameters: list[inspect.Parameter] = []
        flag_classes: dict[str, Any] = {}  # by parameter name
        for name, parameter in inspect.signature(command).parameters.items():
            if name == "option_texts":
                parameters += option_parameters
            elif is_dataclass(parameter.annotation):
                flag_classes[name] = parameter.annotation
                parameters += inspect.signature(flag_classes[name]).parameters.values()
            else:
                parameters.append(parameter)

        @functools.wraps(command)
        def call_command(**arguments: Any) -> None:
            option_texts = _pop_option_texts(arguments, option_annotations)
            for name, flag_class in flag_classes.items():
                values = {field.name: arguments.pop(field.name) for field in fields(flag_class)}
                arguments[name] = flag_class(**values)
            command(option_texts=option_texts, **arguments)

        # typer builds the flags from these two attributes.
        call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return call_command

    return decorate_command


def _make_flag_annotation(option: OptionSpec, panel_title: str) -> Any:
    """Return the typer annotation of `option`. Unless it is boolean, its flag is repeatable."""
    is_boolean = option.kind is bool
    has_shown_default = not is_boolean and option.default not in (None, ())
    help_text = option.help
    if option.choices:
        help_text += f" One of {', '.join(option.choices)}."
    flag = typer.Option(
        help=help_text,
        metavar=option.flag or None,
        show_default=str(option.default) if has_shown_default else False,
        rich_help_panel=panel_title,
    )
    return Annotated[bool | None, flag] if is_boolean else Annotated[list[str] | None, flag]


def _pop_option_texts(arguments: dict[str, Any], option_names: Iterable[str]) -> OptionTexts:
    """Remove the values of the option flags and of `--set` from `arguments`, and return them."""
    option_texts: OptionTexts = []
    for name in option_names:
        value = arguments.pop(name)
        if isinstance(value, bool):
            option_texts.append((name, str(value)))
        elif value:
            option_texts += [(name, text) for text in value]
    assignments = arguments.pop("assignments") or []
    return option_texts + [_parse_assignment(assignment) for assignment in assignments]


def _parse_assignment(assignment: str) -> tuple[str, str]:
    name, separator, text = assignment.partition("=")
    if not separator:
        raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
    return name, text
