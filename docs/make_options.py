"""Print `options.md`, generated from the option declarations."""

from binexp.fields import OptionSpec, get_option_specs
from binexp.options import GROUP_PREFIXES
from binexp.sweep.grid import get_method_option_specs
from binexp.utils.formatting import format_value

INTRODUCTION = """# Options

<!-- Written by `make docs`. -->

Every option is a key in [experiment files](cli.md#experiment-files) and in `--set KEY=VALUE`.
Commas separate the values of a grid axis, or the items of a list; `\\,` is a literal comma."""


def format_row(option: OptionSpec) -> str:
    name = option.name.replace("_", "-")
    flag = "" if option.flag is None else f"`--{name}`"
    if flag and option.default is True:
        flag = f"`--no-{name}`"
    default = "" if option.default in (None, ()) else f"`{format_value(option.default)}`"
    values = ", ".join(option.choices) or ("list" if option.is_list else "")
    if option.low is not None:
        upper_bound = "or more" if option.high is None else f"to {option.high:,}"
        values = f"{option.low:,} {upper_bound}"
    return f"| `{option.name}` | {flag} | {default} | {values} | {option.help} |"


def render_page() -> str:
    groups = {
        group.__doc__: get_option_specs(group, prefix) for group, prefix in GROUP_PREFIXES.items()
    }
    groups |= {f"`{name}`": options for name, options in get_method_option_specs().items()}
    header = "| key | flag | default | values | meaning |\n|---|---|---|---|---|\n"
    tables = [
        f"## {title}\n\n{header}" + "\n".join(map(format_row, options.values()))
        for title, options in groups.items()
        if options
    ]
    return "\n\n".join([INTRODUCTION, *tables])


if __name__ == "__main__":
    print(render_page())
