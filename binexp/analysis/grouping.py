"""Select runs, group them by dataset and by replicate, and label the groups.

Replicates are runs that differ only in `seed` or `split_seed`. A table shows their mean as one row.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from binexp.analysis.results import RunResults
from binexp.exceptions import InputError
from binexp.fields import get_option_specs
from binexp.ledger.schema import DONE
from binexp.options import (
    BASELINE,
    CONTROL,
    DATA_NAMES,
    REFERENCE_METHODS,
    SHARED_OPTIONS,
    HeadOptions,
    get_preset_defaults,
)
from binexp.records import DatasetInfo, FlatRecord
from binexp.utils.formatting import format_option

USER_MODEL = "user model"
# The shared options that can appear in the label of a run.
LABEL_OPTIONS = [
    name for name in SHARED_OPTIONS if name not in {*DATA_NAMES, "method", "hashes", "retrieval"}
]
# A label omits an option that has this value. It includes `budget` even at its default.
UNLABELED_VALUES = {name: SHARED_OPTIONS[name].default for name in LABEL_OPTIONS} | {
    "budget": None,
    "teacher": "dense",  # The declared default, None, is resolved before a run is recorded.
}
BSS_FIELD_BY_KEPT_FIELD = {"kept": "test_bss", "val_kept": "val_bss"}
DATASET_VERSION_LENGTH = 6  # characters of the dataset id in a title


@dataclass(frozen=True, eq=False)
class ReplicateGroup:
    """The replicates of one configuration, which are one row of a table."""

    runs: list[FlatRecord]
    baselines: list[FlatRecord]  # one for each of `runs`
    mean_run: FlatRecord  # the first run, with each metric replaced by its mean over `runs`

    @property
    def is_done(self) -> bool:
        return bool(self.mean_run["status"] == DONE)

    @property
    def is_paired(self) -> bool:
        """Whether the runs and all their baselines succeeded, so that they can be compared."""
        return self.is_done and all(baseline["status"] == DONE for baseline in self.baselines)

    def has_run(self, run: FlatRecord | None) -> bool:
        return any(replicate is run for replicate in self.runs)


@dataclass(frozen=True, kw_only=True)
class DatasetResults:
    """The selected runs on one dataset, or on several splits of one source."""

    title: str
    dataset_info: DatasetInfo
    groups: list[ReplicateGroup]  # baselines, then controls, then codes
    split_count: int
    is_averaged: bool  # if false, each replicate is a separate group

    @property
    def outcomes(self) -> list[str]:
        """The names of the outcomes, with the first target first."""
        return [outcome["name"] for outcome in self.dataset_info["outcomes"]]


@dataclass(frozen=True, kw_only=True)
class RunSelection:
    """The runs that a command shows. The default is the current result of every run key."""

    experiment: str | None = None
    where: str = ""  # a filter expression
    keys: Sequence[str] | None = None  # run keys; ignored if `experiment` is set
    separate_replicates: bool = False  # `--each`: do not average over seeds or splits

    @property
    def is_filtered(self) -> bool:
        return bool(self.experiment or self.where or self.keys)

    def select_datasets(self, results: RunResults) -> list[DatasetResults]:
        """Return the selected runs and their references by dataset, most recently run first."""
        keys = self.keys
        if self.experiment is not None:
            keys = results.list_experiment_keys(self.experiment)
        runs = _select_current_runs(results.filter_runs(self.where), keys)
        runs = _prepend_references(runs, results)
        if not runs:
            raise InputError("no run matches")
        partitions = _partition_by_dataset(runs, results)
        if not self.separate_replicates:
            partitions = _merge_splits(partitions, results)
        return _make_dataset_results(partitions, results, is_averaged=not self.separate_replicates)


def select_recent_datasets(
    results: RunResults, selection: RunSelection, default_limit: int | None = None
) -> tuple[list[DatasetResults], list[DatasetResults]]:
    """Return the datasets to show and those to omit, most recently run first.

    `default_limit` bounds the number shown, unless `selection` has an experiment, filter or keys.
    """
    datasets = selection.select_datasets(results)
    if default_limit is None or selection.is_filtered:
        return datasets, []
    return datasets[:default_limit], datasets[default_limit:]


def _select_current_runs(runs: list[FlatRecord], keys: Sequence[str] | None) -> list[FlatRecord]:
    """Return the current runs of `keys`, in that order.

    If `keys` is None, return all current runs, sorted by method and bit count.
    """
    runs_by_key = {run["key"]: run for run in runs if run["current"]}
    if keys is not None:
        return [runs_by_key[key] for key in keys if key in runs_by_key]
    methods = list(dict.fromkeys(run["method"] for run in runs))
    return sorted(
        runs_by_key.values(), key=lambda run: (methods.index(run["method"]), run["hashes"] or 0)
    )


def _prepend_references(runs: list[FlatRecord], results: RunResults) -> list[FlatRecord]:
    """Return the current baselines and controls of `runs`, followed by the codes among `runs`."""
    references = [results.get_baseline(run) for run in runs]
    references += [run for run in runs if run["method"] == CONTROL]
    references += filter(None, map(results.find_control, runs))
    reference_keys = list(dict.fromkeys(run["key"] for run in references))
    code_runs = [run for run in runs if run["method"] not in REFERENCE_METHODS]
    return _select_current_runs(results.runs, reference_keys) + code_runs


def _partition_by_dataset(runs: list[FlatRecord], results: RunResults) -> list[list[FlatRecord]]:
    """Return the runs of each dataset, starting with the most recently requested dataset."""
    requested_at: dict[str, float] = defaultdict(float)  # by run key
    for request in results.contents.requests:
        requested_at[request.key] = max(requested_at[request.key], request.requested)
    runs_by_dataset = defaultdict(list)
    for run in runs:
        runs_by_dataset[run["dataset"]].append(run)
    return sorted(
        runs_by_dataset.values(),
        key=lambda partition: -max(requested_at[run["key"]] for run in partition),
    )


def _merge_splits(
    partitions: list[list[FlatRecord]], results: RunResults
) -> list[list[FlatRecord]]:
    """Merge the splits of one source that ran the same configurations.

    Means over different sets of splits would not be comparable.
    """
    sources = [results.get_dataset_info(runs[0])["source"] for runs in partitions]
    if len(set(sources)) == len(sources):
        return partitions
    merged: dict[tuple[str, frozenset[str]], list[FlatRecord]] = defaultdict(list)
    for source, runs in zip(sources, partitions, strict=True):
        config_keys = frozenset(map(results.get_config_key, runs))
        merged[source, config_keys] += runs
    return [sorted(runs, key=lambda run: run["method"] != BASELINE) for runs in merged.values()]


def _make_dataset_results(
    partitions: list[list[FlatRecord]], results: RunResults, *, is_averaged: bool
) -> list[DatasetResults]:
    title_counts = Counter(map(format_dataset_title, results.contents.datasets.values()))
    datasets = []
    for runs in partitions:
        dataset_info = results.get_dataset_info(runs[0])
        split_count = count_splits(runs)
        title = format_dataset_title(dataset_info, split_count)
        # A file that was edited between runs is two datasets with one title.
        if title_counts[format_dataset_title(dataset_info)] > 1:
            title += f", version {runs[0]['dataset'][:DATASET_VERSION_LENGTH]}"
        datasets.append(
            DatasetResults(
                title=title,
                dataset_info=dataset_info,
                groups=group_replicates(runs, results, is_averaged=is_averaged),
                split_count=split_count,
                is_averaged=is_averaged,
            )
        )
    return datasets


def count_splits(runs: Iterable[FlatRecord]) -> int:
    """Return the number of dataset ids among `runs`. Each `split_seed` gives a different id."""
    return len({run["dataset"] for run in runs})


def group_replicates(
    runs: list[FlatRecord], results: RunResults, *, is_averaged: bool = True
) -> list[ReplicateGroup]:
    """Group `runs` by configuration, status and `code_version`.

    If `is_averaged` is false, each run is a separate group.
    """
    # Without replicates, the run id avoids the cost of computing configuration keys.
    has_replicates = is_averaged and len({(run["seed"], run["dataset"]) for run in runs}) > 1
    replicates_by_key = defaultdict(list)
    for run in runs:
        key = results.get_config_key(run) if has_replicates else run["id"]
        replicates_by_key[key, run["status"], run["code_version"]].append(run)
    return [make_replicate_group(replicates, results) for replicates in replicates_by_key.values()]


def make_replicate_group(runs: list[FlatRecord], results: RunResults) -> ReplicateGroup:
    """Average the metrics of `runs`. `kept` is the ratio of the means, not the mean ratio."""
    baselines = [results.get_baseline(run) for run in runs]
    if len(runs) == 1:
        return ReplicateGroup(runs, baselines, runs[0])
    mean_run = dict(runs[0])
    option_names = results.records_by_id[mean_run["id"]].options.keys()
    for field in mean_run.keys() - option_names:
        if type(mean_run[field]) in (int, float):  # `isinstance` would include booleans
            values = [run.get(field) for run in runs]
            mean_run[field] = None if None in values else fmean(values)  # type: ignore[arg-type]
    for field, value in mean_run.items():
        metric_name, separator, outcome = field.partition(".")
        if metric_name in BSS_FIELD_BY_KEPT_FIELD and value is not None:
            bss_field = BSS_FIELD_BY_KEPT_FIELD[metric_name] + separator + outcome
            baseline_bss = fmean(baseline[bss_field] for baseline in baselines)
            mean_run[field] = mean_run[bss_field] / baseline_bss
    if len({run["seed"] for run in runs}) > 1:
        mean_run["seed"] = None
    return ReplicateGroup(runs, baselines, mean_run)


def find_replicates(run: FlatRecord, results: RunResults) -> list[FlatRecord]:
    """Return `run`, followed by the current runs on its dataset that differ only in `seed`."""
    config_key = results.get_config_key(run)
    return [run] + [
        candidate
        for candidate in results.runs
        if candidate["current"]
        and candidate["seed"] != run["seed"]
        and all(candidate[field] == run[field] for field in ("dataset", "status", "code_version"))
        and results.get_config_key(candidate) == config_key
    ]


def format_dataset_name(dataset_info: DatasetInfo) -> str:
    """Return the value of `--data`, with a suffix if the data is simulated."""
    name = str(dataset_info["options"]["data"])
    return f"{name} (simulated)" if dataset_info["simulated"] else name


def format_dataset_title(dataset_info: DatasetInfo, split_count: int = 1) -> str:
    """Return the name of a dataset, its target and its nondefault data options."""
    options = dataset_info["options"]
    items = [format_dataset_name(dataset_info)]
    if "target" in options:
        items.append(_format_target(dataset_info))
    for name, value in options.items():
        spec = SHARED_OPTIONS[name]
        default = "random" if name == "split" else spec.default
        is_averaged_over = name == "split_seed" and split_count > 1
        if spec.show_in_title and value != default and not is_averaged_over:
            items.append(format_option(name, value))
    if split_count > 1:
        items.append(f"{split_count} splits")
    return ", ".join(items)


def _format_target(dataset_info: DatasetInfo) -> str:
    options = dataset_info["options"]
    text = f"target {options['target']}"
    if "positive" not in options:
        return text
    positive = options["positive"]
    if positive not in dataset_info["outcomes"][0]["classes"]:  # it has the form OUTCOME=CLASS
        return f"{text}, positive {positive}"
    return text if positive == "1" else f"{text} = {positive}"


def list_nondefault_options(run: FlatRecord) -> list[str]:
    """Return the names of the nondefault options of `run`, except data options."""
    preset_defaults = get_preset_defaults(run)
    defaults = UNLABELED_VALUES | preset_defaults if preset_defaults else UNLABELED_VALUES
    shared_names = [name for name in LABEL_OPTIONS if run[name] not in (None, defaults[name])]
    return [*shared_names, *run["method_options"]]


def format_run_label(run: FlatRecord, option_names: Iterable[str], *, with_method: bool) -> str:
    """Return the values of `option_names` in `run`, after its method if `with_method` is true.

    The label of a baseline or control always includes the method.
    """
    method = run["method"]
    items = []
    if method == BASELINE:
        items.append(format_baseline_label(run))
    elif with_method or method in REFERENCE_METHODS:
        items.append(method)
    items += [format_option(name.removeprefix(f"{method}."), run[name]) for name in option_names]
    return ", ".join(items)


def format_baseline_label(run: FlatRecord) -> str:
    """Return the label of the baseline of `run`. An outcome not in `--baseline` uses `dense`."""
    if not run["baseline"]:
        return BASELINE
    outcomes = [run["target"], *(run["also_target"] or []), *(run["probe"] or [])]
    # The option is either one column, for the first target, or a list OUTCOME=COLUMN,...
    assignments = f",{run['baseline']}"
    is_partial = len(outcomes) > 1 and not all(f",{name}=" in assignments for name in outcomes)
    return f"{USER_MODEL} + {BASELINE}" if is_partial else USER_MODEL


def format_code_label(run: FlatRecord) -> str:
    """Return the method of `run` with its nondefault options, except `seed`."""
    option_names = [name for name in list_nondefault_options(run) if name != "seed"]
    return format_run_label(run, option_names, with_method=True)


def make_row_labels(
    runs: list[FlatRecord], excluded_options: Collection[str] = ()
) -> tuple[list[str], str]:
    """Return a label for each of `runs`, and a label of the options that they share.

    A nondefault option is shared if it is equal in all runs to which it applies, and there are at
    least two. `excluded_options` appear in no row label.
    """
    names_by_run = [
        [name for name in list_nondefault_options(run) if name not in excluded_options]
        for run in runs
    ]
    values_by_name = {
        name: [run.get(name) for run in runs if _is_applicable(name, run)]
        for name in dict.fromkeys(name for names in names_by_run for name in names)
    }
    shared_values = {
        name: values[0]
        for name, values in values_by_name.items()
        if values.count(values[0]) == len(values) > 1
    }
    code_methods = {run["method"] for run in runs if run["method"] not in REFERENCE_METHODS}
    is_method_shared = len(code_methods) == 1
    with_method = not is_method_shared and "method" not in excluded_options

    labels = []
    for run, names in zip(runs, names_by_run, strict=True):
        # If any row shows its seed, show the default seed too.
        if "seed" in values_by_name and "seed" not in names and run["seed"] is not None:
            names.append("seed")
        distinct_names = [name for name in names if name not in shared_values]
        labels.append(format_run_label(run, distinct_names, with_method=with_method))
    shared_items = list(code_methods) if is_method_shared else []
    shared_items += [format_option(name, value) for name, value in shared_values.items()]
    return labels, ", ".join(shared_items)


def _is_applicable(option_name: str, run: FlatRecord) -> bool:
    """Return whether an option applies to `run`.

    A shared option whose default is None applies even when it is unset, except for a head option
    of a run without a head.
    """
    if option_name in SHARED_OPTIONS and SHARED_OPTIONS[option_name].default is None:
        has_head = run["epochs"] is not None
        return has_head or option_name not in get_option_specs(HeadOptions)
    return run.get(option_name) is not None
