"""An in-memory view of a ledger, with each run as a flat record.

Flat records are what `runs --format json` prints and what filters read. Throughout `analysis` and
`report`, a variable named `run` holds one.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Self

from binexp.analysis.filters import parse_filter
from binexp.exceptions import InputError, format_name_list, make_unknown_name_error
from binexp.ledger.database import Ledger, LedgerContents
from binexp.ledger.schema import DONE, RunRecord, select_current_records
from binexp.metric_specs import (
    BIT_METRICS,
    ENCODER_METRICS,
    OUTCOME_METRICS,
    SEARCH_METRICS,
    SOFT_CODE_METRICS,
    list_field_names,
)
from binexp.options import (
    CONTROL,
    DATA_NAMES,
    PROTOCOL_NAMES,
    SHARED_OPTIONS,
    SPLITS,
    select_key_options,
)
from binexp.paths import rebase_path_options
from binexp.records import (
    DatasetInfo,
    FlatRecord,
    MetricValues,
    OptionValues,
    get_run_metrics,
    get_split_scores,
)
from binexp.utils.formatting import escape_control_characters

# `kept` is defined only if the reference's BSS is more than this many standard errors above 0.
SIGNIFICANT_Z_SCORE = 1.96
MIN_SHORT_ID_LENGTH = 6
# Runs of one configuration may differ in these options.
REPLICATE_OPTIONS = {*DATA_NAMES, "seed"}

# Each of these also exists as FIELD.OUTCOME. Without the suffix, it refers to the first target.
OUTCOME_FIELDS = ["kept", "val_kept", *list_field_names(OUTCOME_METRICS.values())]
ENCODER_FIELDS = list_field_names(ENCODER_METRICS.values())
BIT_FIELDS = list_field_names(BIT_METRICS.values())
SOFT_CODE_FIELDS = list_field_names(SOFT_CODE_METRICS.values())
TEST_SEARCH_FIELDS = list_field_names(SEARCH_METRICS.values())
SEARCH_FIELDS = [
    prefix + name for prefix in ("", "float_", "val_", "val_float_") for name in TEST_SEARCH_FIELDS
]
CODE_FIELDS = [*BIT_FIELDS, *SOFT_CODE_FIELDS, "distance", *SEARCH_FIELDS]
# The leading fields of every flat record, even that of a failed run.
EMPTY_RUN = dict.fromkeys(
    [
        "id",
        "status",
        *SHARED_OPTIONS,
        "best_epoch",
        "level_of_bin",
        "kept",
        *(f"{split}_bss" for split in SPLITS),
    ]
)

# A code and its control have the same value of this key.
_get_protocol_key = itemgetter("baseline_run", *PROTOCOL_NAMES)


class RunResults:
    """The runs of a ledger, read once.

    Parameters
    ----------
    ledger
        The ledger to read.
    keys
        If not None, only the runs with these keys are read. They must include their baselines.
    allow_empty
        Whether to accept a ledger that has no runs.

    Attributes
    ----------
    runs
        The flat records, oldest first.
    runs_by_id
        The flat records by run id.
    records_by_id
        The stored `RunRecord`s by run id.

    Raises
    ------
    InputError
        If the ledger does not exist, or is empty and `allow_empty` is false.
    """

    def __init__(
        self, ledger: Ledger, keys: Collection[str] | None = None, *, allow_empty: bool = False
    ) -> None:
        if not ledger.path.exists():
            raise InputError(f"there is no ledger at {ledger.path}; `binexp run` creates one")
        self.ledger = ledger
        self.contents = ledger.read_contents(keys)
        if not (self.contents.run_ids or allow_empty):
            raise InputError(f"the ledger {ledger.path} has no runs")
        self.runs = _flatten_runs(self.contents)
        self.runs_by_id = {run["id"]: run for run in self.runs}
        self.records_by_id: dict[str, RunRecord] = {
            record.id: record for record in self.contents.records
        }

    @classmethod
    def read_for_run(cls, ledger: Ledger, id_prefix: str) -> Self:
        """Read only the runs that are needed to look up and show the run with `id_prefix`."""
        return cls(
            ledger, ledger.find_keys_by_id_prefix(escape_control_characters(id_prefix).lower())
        )

    def find_run(self, id_prefix: str) -> FlatRecord:
        """Return the run whose id starts with `id_prefix`. Raise `InputError` unless unique."""
        run_ids = [run_id for run_id in self.runs_by_id if run_id.startswith(id_prefix.lower())]
        if not run_ids:
            raise InputError(f"no run id starts with {id_prefix!r}; `binexp runs` lists the ids")
        if len(run_ids) > 1:
            raise InputError(
                f"the id prefix {id_prefix!r} matches several runs: {format_name_list(run_ids)}"
            )
        return self.runs_by_id[run_ids[0]]

    def filter_runs(self, where: str, experiment: str | None = None) -> list[FlatRecord]:
        """Return the runs that match the filter `where` and any `experiment`, oldest first."""
        runs = self.runs
        if where:
            run_filter = parse_filter(where)
            run_filter.validate_fields(collect_field_names(runs))
            runs = [run for run in runs if run_filter.matches(run)]
        if experiment is None:
            return runs
        keys = set(self.list_experiment_keys(experiment))
        return [run for run in runs if run["key"] in keys]

    def list_experiment_keys(self, experiment: str) -> list[str]:
        """Return the run keys of `experiment`, in the order of its file."""
        all_requests = self.contents.requests
        requests = [request for request in all_requests if request.experiment == experiment]
        if not requests:
            names = sorted({request.experiment for request in all_requests} - {""})
            if names:
                raise make_unknown_name_error("experiment", experiment, names)
            raise InputError(f"unknown experiment {experiment!r}; the ledger has no experiments")
        return [request.key for request in sorted(requests, key=attrgetter("position"))]

    def get_dataset_info(self, run: FlatRecord) -> DatasetInfo:
        """Return the metadata of the dataset of `run`."""
        return self.contents.datasets[run["dataset"]]

    def get_local_options(self, run: FlatRecord) -> OptionValues:
        """Return the options of `run`, with its latest data paths rebased for this process."""
        dataset_info = self.get_dataset_info(run)
        paths = rebase_path_options(dataset_info["options"], self.ledger.path.parent)
        options = self.records_by_id[run["id"]].options | paths
        if dataset_info["vector_width"]:
            # For vectors, `retrieval` defaults to true, but it is recorded only if it is true.
            options.setdefault("retrieval", False)
        return options

    def get_config_key(self, run: FlatRecord) -> str:
        """Return a key that is equal for runs whose options differ only in data and seed."""
        options = select_key_options(self.records_by_id[run["id"]].options)
        return repr([(name, options[name]) for name in sorted(options.keys() - REPLICATE_OPTIONS)])

    def get_baseline(self, run: FlatRecord) -> FlatRecord:
        """Return the baseline run of `run`. A baseline is its own baseline."""
        return self.runs_by_id[run["baseline_run"]]

    def find_control(self, run: FlatRecord) -> FlatRecord | None:
        """Return the unregularized `float` run with the baseline and protocol of `run`, if any."""
        if not self._controls_by_protocol:
            return None
        return self._controls_by_protocol.get(_get_protocol_key(run))

    def get_short_id(self, run: FlatRecord) -> str:
        """Return a prefix of the id of `run` that is unique in the ledger."""
        return str(run["id"][: self._short_id_length])

    @cached_property
    def _controls_by_protocol(self) -> dict[tuple[object, ...], FlatRecord]:
        return {
            _get_protocol_key(run): run
            for run in self.runs
            if run["method"] == CONTROL and run["status"] == DONE
            if run["bias"] and not (run["l1"] or run["l2"])
        }

    @cached_property
    def _short_id_length(self) -> int:
        length = MIN_SHORT_ID_LENGTH
        while max(Counter(run_id[:length] for run_id in self.contents.run_ids).values()) > 1:
            length += 1
        return length


def collect_field_names(runs: Iterable[FlatRecord]) -> list[str]:
    """Return the fields that every run has, then the other fields of `runs` in order."""
    fields = dict(EMPTY_RUN)
    for run in runs:
        if not run.keys() <= fields.keys():
            fields |= run
    return list(fields)


def divide_skill(bss: float, reference_bss: float, standard_error: float) -> float | None:
    """Return `bss / reference_bss`, or None if `reference_bss` is not significantly above 0."""
    return bss / reference_bss if reference_bss > SIGNIFICANT_Z_SCORE * standard_error else None


def _flatten_runs(contents: LedgerContents) -> list[FlatRecord]:
    """Return a flat record for each run in `contents`, oldest first."""
    records_by_id = {record.id: record for record in contents.records}
    current_by_key = select_current_records(contents.records)
    experiments_by_key = defaultdict(list)
    for request in contents.requests:
        if request.experiment:
            experiments_by_key[request.key].append(request.experiment)

    runs = []
    for record in contents.records:
        baseline = record if record.is_baseline else records_by_id.get(record.baseline or "")
        run = EMPTY_RUN | record.options
        run["id"] = record.id
        run["status"] = record.status
        if record.is_done:
            _add_metrics(run, record, baseline)
        run["error"] = record.error
        run["method_options"] = record.summary["method_options"]
        run["current"] = current_by_key[record.key] is record
        run["stale"] = record.is_stale
        run["code_version"] = record.code
        run["experiments"] = experiments_by_key.get(record.key, [])
        run["baseline_run"] = baseline.id if baseline else None
        run["dataset"] = record.dataset
        run["key"] = record.key
        run["finished"] = datetime.fromtimestamp(int(record.finished), UTC).isoformat()
        runs.append(run)
    return runs


def _add_metrics(run: FlatRecord, record: RunRecord, baseline: RunRecord | None) -> None:
    """Add the metrics of `record` to `run`, with `kept` relative to `baseline`."""
    baseline_outcomes = baseline.summary.get("outcomes", {}) if baseline else {}
    for outcome, scores in record.summary["outcomes"].items():
        metrics: MetricValues = {
            "best_epoch": scores["best_epoch"],
            "live_bits": scores["live_bits"],
        }
        for split, split_scores in get_split_scores(scores).items():
            for name, value in split_scores.items():
                metrics[f"{split}_{name}"] = value
        if baseline_scores := baseline_outcomes.get(outcome):
            metrics["kept"] = _compute_kept(scores["test"], baseline_scores["test"])
            metrics["val_kept"] = _compute_kept(scores["val"], baseline_scores["val"])
        else:
            metrics["kept"] = None
            metrics["val_kept"] = None
        if outcome == record.options["target"]:
            run |= metrics
        for field, value in metrics.items():
            run[f"{field}.{outcome}"] = value
    run |= get_run_metrics(record.summary)


def _compute_kept(scores: dict[str, float], baseline_scores: dict[str, float]) -> float | None:
    return divide_skill(scores["bss"], baseline_scores["bss"], baseline_scores["bss_se"])
