"""Assignment of a role to each column: outcome, weight, split, baseline, embedding or feature."""

import re
from dataclasses import dataclass

from binexp.data.arff import WEIGHT_COLUMN
from binexp.data.sources import Source
from binexp.data.splits import SplitSpec, choose_split_spec, find_split_column
from binexp.data.tables import find_column, find_columns
from binexp.data.typed_table import TypedTable
from binexp.exceptions import InputError, format_name_list
from binexp.fields import get_option_specs
from binexp.options import DataOptions

DROPPED_ROLE = "dropped"


@dataclass(frozen=True)
class Roles:
    """The column names of each role, spelled as in the table."""

    targets: list[str]  # the primary target is at index 0
    probes: list[str]
    weight: str | None
    baseline_patterns: dict[str, str]  # by outcome, the column name or glob from --baseline
    positive_labels: dict[str, str]  # by outcome, the class from --positive
    embedding: list[str]
    split_spec: SplitSpec
    dropped: list[str]
    features: list[str]
    time_candidates: list[str]  # the columns that may turn the default split into a time split


def assign_roles(source: Source, table: TypedTable, options: DataOptions) -> Roles:
    """Resolve the column options against `table`. Columns with no other role are features.

    Raise `InputError` if a column has two roles, or if a required target or all inputs are missing.
    """
    target = options.target or source.target
    has_vectors = source.vectors is not None or bool(options.embedding)
    _check_target(target, table, options, has_vectors)
    if options.embedding and source.vectors is not None:
        raise InputError(f"--embedding requires a table, but {options.data} contains vectors")

    targets = []
    if target:
        targets = [table.find_column(target), *_match_columns(table, *options.also_target)]
    dropped = _match_columns(table, *options.drop)
    probes = _match_columns(table, *options.probe)
    if targets == [source.target]:
        targets += [name for name in source.additional_targets if name not in probes + dropped]
    if not probes and targets[:1] == [source.target]:
        probes = [name for name in source.probes if name not in targets + dropped]
    weight = table.find_column(options.weight) if options.weight else None
    if weight is None and WEIGHT_COLUMN in table.column_names and WEIGHT_COLUMN not in dropped:
        weight = WEIGHT_COLUMN
    baseline_patterns = _parse_baseline(options.baseline, table, targets + probes)
    split_spec = choose_split_spec(options, table, source.group_column)
    embedding = [name for name in _match_columns(table, options.embedding) if name not in dropped]

    # The keys describe the roles in error messages.
    names_by_role = {"a target": targets, "a probe": probes}
    if weight:
        names_by_role["the weight"] = [weight]
    for outcome_name, pattern in baseline_patterns.items():
        names_by_role[f"the baseline of {outcome_name!r}"] = _match_columns(table, pattern)
    names_by_role["an embedding column"] = embedding
    names_by_role[DROPPED_ROLE] = dropped
    role_by_name = _invert_roles(names_by_role)

    reserved_names = {
        *role_by_name,
        *source.true_probabilities,
        *source.additional_targets,
        source.target,
        source.group_column,
        WEIGHT_COLUMN,
        split_spec.column,
        find_split_column(table),
    }
    features = []
    if not has_vectors:
        features = [name for name in table.column_names if name not in reserved_names]
    if not (features or embedding or source.vectors is not None):
        raise InputError(f"{options.data} has no feature column: every column has another role")

    time_candidates = []
    if targets and options.split is None and split_spec.strategy == "random":
        time_candidates = [
            name for name in table.column_names if name in dropped or name not in role_by_name
        ]
    return Roles(
        targets=targets,
        probes=probes,
        weight=weight,
        baseline_patterns=baseline_patterns,
        positive_labels=_parse_positive(options.positive, targets + probes),
        embedding=embedding,
        split_spec=split_spec,
        dropped=dropped,
        features=features,
        time_candidates=time_candidates,
    )


def _match_columns(table: TypedTable, *patterns: str | None) -> list[str]:
    return find_columns(table.column_names, [pattern for pattern in patterns if pattern])


def _check_target(
    target: str | None, table: TypedTable, options: DataOptions, has_vectors: bool
) -> None:
    """Raise `InputError` if the data or an option requires a target and there is none."""
    requires_target = any(
        getattr(options, name)
        for name, spec in get_option_specs(DataOptions).items()
        if spec.requires_target
    )
    if not table.column_names and (target or requires_target):
        raise InputError(f"{options.data} contains no labels; pass a label table with --labels")
    if target is None and (requires_target or not has_vectors):
        raise InputError(
            "no target column is specified; pass --target with one of "
            f"{format_name_list(table.column_names)}"
        )


def _invert_roles(names_by_role: dict[str, list[str]]) -> dict[str, str]:
    """Return the role of each column name. Raise `InputError` if a column has two."""
    role_by_name: dict[str, str] = {}
    for role, names in names_by_role.items():
        for name in names:
            if name in role_by_name:
                raise InputError(f"column {name!r} cannot be both {role_by_name[name]} and {role}")
            role_by_name[name] = role
    return role_by_name


def _parse_positive(text: str | None, outcome_names: list[str]) -> dict[str, str]:
    """Parse `LABEL` or `OUTCOME=LABEL,...` into labels by outcome. A label may contain `=`."""
    if text is None:
        return {}
    name_pattern = "|".join(map(re.escape, outcome_names))
    # `tokens` alternates between an outcome name and its label.
    primary_label, *tokens = re.split(rf"(?i)(?:^|,)\s*({name_pattern})\s*=", text)
    names = [find_column(outcome_names, name) for name in tokens[::2]]
    items = list(zip(names, tokens[1::2], strict=True))
    if primary_label:
        items.insert(0, (outcome_names[0], primary_label))
    if len(dict(items)) < len(items):
        raise InputError(f"--positive {text} specifies two classes for one outcome")
    return {name: label.strip() for name, label in items}


def _parse_baseline(
    text: str | None, table: TypedTable, outcome_names: list[str]
) -> dict[str, str]:
    """Parse `COL` or `OUTCOME=COL,...` into patterns by outcome, ordered as `outcome_names`."""
    if text is None:
        return {}
    if text in table.column_names:
        return {outcome_names[0]: text}
    patterns: dict[str, str] = {}
    for item in re.split(r",(?=[^,]*=)", text):
        if "=" in item:
            requested_name, pattern = map(str.strip, item.split("=", 1))
            name = table.find_column(requested_name)
        else:
            name = outcome_names[0]
            pattern = item.strip()
        if name not in outcome_names:
            raise InputError(
                f"--baseline names {name!r}, which is not a target or a probe; "
                f"the outcomes are {format_name_list(outcome_names)}"
            )
        if name in patterns or not pattern:
            raise InputError(f"--baseline requires exactly one column for outcome {name!r}")
        patterns[name] = pattern
    return {name: patterns[name] for name in outcome_names if name in patterns}
