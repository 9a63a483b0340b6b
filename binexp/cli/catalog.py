"""The table of `binexp methods`. It is a separate module because the binarizers import torch."""

import inspect

from binexp.binarizers import BINARIZERS
from binexp.fields import get_option_specs
from binexp.options import BASELINE
from binexp.report.table import Table, TableColumn
from binexp.utils.formatting import format_value

OPTIONS_FIELD = "own"  # the name of this column in CSV and JSON output
METHOD_COLUMNS = [
    TableColumn("method", "method"),
    TableColumn("summary", "description", is_wrappable=True),
    TableColumn(OPTIONS_FIELD, "options", is_wrappable=True),
]


def make_method_table() -> Table:
    """Return a row for each method, with its docstring's first line and its default options."""
    records = [{"method": BASELINE, "summary": "No code: the baseline on the full embedding."}]
    for method_name, binarizer_class in BINARIZERS.items():
        summary = (inspect.getdoc(binarizer_class) or "").partition("\n")[0]
        defaults = [
            f"{option_name}={format_value('auto' if option.default is None else option.default)}"
            for option_name, option in get_option_specs(binarizer_class).items()
        ]
        records.append(
            {"method": method_name, "summary": summary, OPTIONS_FIELD: ", ".join(defaults)}
        )
    note = "Set a method's option with --set METHOD.OPTION=VALUE."
    return Table(METHOD_COLUMNS, records, notes=[note])
