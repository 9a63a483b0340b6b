"""The conclusions that `best` and `compare` draw from the test split.

The verdict of `best` checks the code that validation selected, and never selects another one.
`compare` tests whether two runs on the same test rows differ.
"""

import math

from binexp.analysis.data_warnings import get_data_warnings
from binexp.analysis.decision import Candidate, Decision
from binexp.analysis.grouping import (
    find_replicates,
    format_baseline_label,
    format_code_label,
    format_dataset_title,
    make_replicate_group,
)
from binexp.analysis.intervals import BlockErrors, Interval
from binexp.analysis.results import RunResults
from binexp.analysis.retention import (
    RetentionInterval,
    estimate_recall_retention,
    estimate_skill_retention,
)
from binexp.exceptions import InputError, VerdictError
from binexp.ledger.schema import DONE
from binexp.options import CONTROL, RANKING_RECALL, REFERENCE_METHODS
from binexp.records import DatasetInfo, FlatRecord
from binexp.report.columns import DIFFERENCE_FORMAT, KEPT_FORMAT, SCORE_FORMAT
from binexp.report.run_details import format_assignments
from binexp.report.table import Table, TableColumn
from binexp.utils.arithmetic import ceil_div
from binexp.utils.formatting import format_count

# The values of the output field `answer`.
CONFIRMED = "confirmed"
UNCONFIRMED = "unconfirmed"
REFUTED = "refuted"
UNREACHED = "unreached"
# The conclusive values of the output field `finding`.
FINDING_ABOVE_KEEP = "holds"
FINDING_BELOW_KEEP = "falls short"

FLOAT32_BYTES = 4
MAX_SUGGESTED_ROW_COUNT = 1e10
# A `relative_reference_bss` of at least this value rounds to 100%, and needs no note.
WEAK_REFERENCE_THRESHOLD = 0.995

COMPARE_COLUMNS = [
    TableColumn("outcome", "\noutcome", is_key=True),
    TableColumn("a", "test BSS\nof A", SCORE_FORMAT),
    TableColumn("b", "test BSS\nof B", SCORE_FORMAT),
    TableColumn("difference", "\nA - B", DIFFERENCE_FORMAT),
    TableColumn("low", "95%\nfrom", DIFFERENCE_FORMAT),
    TableColumn("high", "\nto", DIFFERENCE_FORMAT),
    TableColumn("answer", "\nanswer", is_wrappable=True),
    TableColumn("noise", "noise", is_hidden=True),
    TableColumn("seeds", "seeds", "d", is_hidden=True),
]


def make_verdict_table(decision: Decision, results: RunResults) -> Table:
    """Return the verdict on the selected code, with a row for each outcome."""
    dataset = decision.dataset
    candidate = decision.selected_candidate
    run = decision.selected_run
    if candidate is None or run is None:
        return _make_empty_verdict_table(decision)

    block_errors = BlockErrors(results, [*candidate.group.runs, *candidate.references])
    outcomes = dataset.outcomes or [RANKING_RECALL]
    checks = [_check_outcome(outcome, decision, block_errors) for outcome in outcomes]
    code_name = f"{_format_code_name(run)} (run {results.get_short_id(run)})"
    answer, explanation = _decide_verdict(checks, decision, code_name)
    has_control = any(reference["method"] == CONTROL for reference in candidate.references)
    metadata = {
        "grid": dataset.title,
        "keep": decision.keep,
        "answer": answer,
        "run": run["id"],
        "hashes": run["hashes"],
        "options": format_code_label(run),
        "n": len(candidate.group.runs),
        "reference": CONTROL if has_control else "baseline",
        "bytes": ceil_div(run["hashes"], 8),
        "float_bytes": FLOAT32_BYTES * _get_dimension(run, dataset.dataset_info),
        "explained_variance": candidate.group.mean_run.get("explained_variance"),
    }
    if run.get("distance"):
        metadata["distance"] = run["distance"]
    # The control differs from the baseline if their ratio does not print as 100.0%.
    has_control_loss = any(round(check["float_of_baseline"] or 1, 3) != 1 for check in checks)
    notes = [
        *_make_selection_notes(decision, candidate, checks),
        *_make_code_notes(candidate, metadata, has_control_loss),
        *_make_source_notes(dataset.title, candidate, checks),
        *get_data_warnings(dataset.dataset_info),
    ]
    columns = _make_verdict_columns(
        has_replicates=len(candidate.group.runs) > 1, has_control_loss=has_control_loss
    )
    return Table(columns, checks, f"{answer}: {explanation}", notes, metadata)


def require_confirmed(verdicts: list[Table]) -> None:
    """Raise `VerdictError` unless each table from `make_verdict_table` is confirmed."""
    for verdict in verdicts:
        answer = verdict.metadata["answer"]
        if answer != CONFIRMED:
            raise VerdictError(
                f"the verdict on {verdict.metadata['grid']} is {answer}, not {CONFIRMED}"
            )


def _make_empty_verdict_table(decision: Decision) -> Table:
    """Return the verdict for a dataset on which no code could be ranked."""
    dataset = decision.dataset
    finished_methods = {group.mean_run["method"] for group in dataset.groups if group.is_done}
    if finished_methods.difference(REFERENCE_METHODS):
        finding = "no finished code has a baseline whose validation BSS is significantly above 0"
    else:
        finding = "the selected runs include no finished code, only baselines or controls"
    return Table(
        columns=_make_verdict_columns(has_replicates=False, has_control_loss=False),
        records=[{"finding": finding}],
        title=f"{UNREACHED}: {dataset.title}",
        metadata={"grid": dataset.title, "keep": decision.keep, "answer": UNREACHED},
    )


def _format_code_name(run: FlatRecord) -> str:
    return f"{format_code_label(run)} at {format_count(int(run['hashes']), 'bit')}"


def _get_dimension(run: FlatRecord, dataset_info: DatasetInfo) -> int:
    """Return the dimension of the embedding that the code of `run` replaces."""
    return int(dataset_info["vector_width"] or run["encoder.output_width"] or run["encoder.width"])


def _make_verdict_columns(*, has_replicates: bool, has_control_loss: bool) -> list[TableColumn]:
    return [
        TableColumn("outcome", "\noutcome", is_key=True),
        TableColumn("val_kept", "val\nkept", KEPT_FORMAT),
        TableColumn("kept", "test\nkept", KEPT_FORMAT),
        TableColumn("low", "95%\nfrom", KEPT_FORMAT),
        TableColumn("high", "\nto", KEPT_FORMAT),
        TableColumn("run_kept", "this\nrun", KEPT_FORMAT, is_hidden=not has_replicates),
        TableColumn("finding", "\nfinding", is_wrappable=True),
        TableColumn(
            "float_of_baseline",
            "floats, of\nthe baseline",
            KEPT_FORMAT,
            is_hidden=not has_control_loss,
            starts_section=True,
        ),
        TableColumn(
            "code_of_baseline",
            "code, of\nthe baseline",
            KEPT_FORMAT,
            is_hidden=not has_control_loss,
        ),
        TableColumn("test_rows_needed", "rows", "d", is_hidden=True),
        TableColumn("noise", "noise", is_hidden=True),
        TableColumn("is_covered", "covered", is_hidden=True),
        TableColumn("is_noisy", "noisy", is_hidden=True),
    ]


def _check_outcome(outcome: str, decision: Decision, block_errors: BlockErrors) -> FlatRecord:
    """Return the verdict's record for `outcome`, which compares its test interval with `keep`."""
    assert decision.selected_candidate is not None
    assert decision.selected_replicate is not None
    dataset = decision.dataset
    candidate = decision.selected_candidate
    keep = decision.keep
    test_row_count = dataset.dataset_info["rows"]["test"]
    if dataset.outcomes:
        interval = estimate_skill_retention(candidate, outcome, keep, block_errors)
    else:
        interval = estimate_recall_retention(candidate.group, keep, block_errors.results)
        test_row_count = min(test_row_count, candidate.group.mean_run["max_queries"])
    finding, required_row_count = _classify_interval(interval, keep, test_row_count)
    run_kept = decision.selected_replicate.compute_kept(outcome, "test")
    if finding == FINDING_ABOVE_KEEP and run_kept is not None and run_kept < keep:
        finding = "open; it holds on average, but not for this run"

    is_required = outcome in decision.deciding_outcomes or outcome in dataset.outcomes[:1]
    is_covered = is_required or finding in (FINDING_ABOVE_KEEP, FINDING_BELOW_KEEP)
    code_against_baseline = Candidate(candidate.group, references=candidate.group.baselines)
    code_of_baseline = code_against_baseline.compute_kept(outcome, "test")
    val_kept = candidate.compute_kept(outcome, "val")
    has_baseline_skill = code_against_baseline.compute_kept(outcome, "val") is not None
    is_lost_by_control = has_baseline_skill and val_kept is None
    if not is_covered:
        finding = "even the floats lose it" if is_lost_by_control else "too noisy to rank the codes"
    float_of_baseline = None
    if dataset.outcomes and code_of_baseline is not None:
        float_of_baseline = _compute_reference_kept(candidate, outcome)
    return {
        "outcome": outcome,
        "val_kept": val_kept,
        "kept": interval.estimate,
        "low": interval.low,
        "high": interval.high,
        "run_kept": run_kept,
        "finding": finding,
        "float_of_baseline": float_of_baseline,
        "code_of_baseline": code_of_baseline,
        "test_rows_needed": required_row_count,
        "noise": interval.noise,
        "is_covered": is_covered,
        "is_noisy": outcome in decision.noisy_outcomes and not is_lost_by_control,
    }


def _compute_reference_kept(candidate: Candidate, outcome: str) -> float:
    """Return the test BSS of the references of `candidate` divided by that of its baselines."""
    field = f"test_bss.{outcome}"
    reference_sum = sum(run[field] for run in candidate.references)
    return float(reference_sum / sum(run[field] for run in candidate.group.baselines))


def _classify_interval(
    interval: RetentionInterval, keep: float, test_row_count: int
) -> tuple[str, int | None]:
    """Return the `finding` and, if a larger test split would be conclusive, its row count."""
    if interval.required_row_factor is None:
        return interval.noise, None
    if interval.low is not None and interval.low >= keep:
        return FINDING_ABOVE_KEEP, None
    if interval.high is not None and interval.high < keep:
        return FINDING_BELOW_KEEP, None
    if math.isinf(interval.required_row_factor):
        return "open; more seeds would settle it, and more rows would not", None
    exact_row_count = interval.required_row_factor * test_row_count
    if exact_row_count > MAX_SUGGESTED_ROW_COUNT:
        return "open; it is too close to settle", None
    rounded_row_count = int(float(f"{exact_row_count:.2g}"))  # two significant digits
    row_count = max(rounded_row_count, test_row_count + 1)
    return f"open; about {row_count:,} test rows would settle it", row_count


def _decide_verdict(
    checks: list[FlatRecord], decision: Decision, code_name: str
) -> tuple[str, str]:
    """Return the `answer` and a sentence that explains it."""
    keep_text = f"{100 * decision.keep:g}%"
    if not decision.is_reached:
        return UNREACHED, f"no code keeps {keep_text} on validation; the closest is {code_name}"
    prefix = f"validation selected {code_name}, but"
    refuted_checks = [check for check in checks if check["finding"] == FINDING_BELOW_KEEP]
    if refuted_checks:
        outcomes = _join_outcomes(refuted_checks)
        return REFUTED, f"{prefix} on test it keeps under {keep_text} for {outcomes}"
    covered_checks = [check for check in checks if check["is_covered"]]
    open_checks = [check for check in covered_checks if check["finding"] != FINDING_ABOVE_KEEP]
    if open_checks:
        outcomes = _join_outcomes(open_checks)
        return UNCONFIRMED, f"{prefix} the test split does not confirm {keep_text} for {outcomes}"
    outcomes = _join_outcomes(covered_checks)
    return CONFIRMED, f"{code_name} is the shortest code that keeps {keep_text} for {outcomes}"


def _join_outcomes(checks: list[FlatRecord]) -> str:
    return ", ".join(check["outcome"] for check in checks)


def _make_selection_notes(
    decision: Decision, candidate: Candidate, checks: list[FlatRecord]
) -> list[str]:
    """Explain which outcomes and references affected the selection of `candidate`."""
    notes = []
    if decision.dataset.outcomes:
        covered_checks = [check for check in checks if check["is_covered"]]
        notes.append(f"The verdict covers {_join_outcomes(covered_checks)} and no other outcome.")
    noisy_outcomes = [check["outcome"] for check in checks if check["is_noisy"]]
    if noisy_outcomes:
        notes.append(f"Too noisy on validation to rank the codes: {', '.join(noisy_outcomes)}.")
        ranking_outcome = decision.ranking_outcomes[0]
        if ranking_outcome in noisy_outcomes:
            notes.append(f"All outcomes are noisy, so {ranking_outcome} ranked the codes.")
    if decision.rejected_candidate:
        notes.append(
            f"Ranking by {', '.join(decision.ranking_outcomes)} alone would select "
            f"{_format_code_name(decision.rejected_candidate.group.mean_run)}, but its validation "
            f"interval for {', '.join(decision.rejecting_outcomes)} is entirely below --keep."
        )
    if candidate.relative_reference_bss < WEAK_REFERENCE_THRESHOLD:
        notes.append(
            f"Its embedding has {candidate.relative_reference_bss:.0%} of the validation BSS of "
            "the best encoder and protocol; the selection multiplied its `kept` by that factor."
        )
    return notes


def _make_code_notes(
    candidate: Candidate, metadata: FlatRecord, has_control_loss: bool
) -> list[str]:
    """Describe the size, reference and search distance of `candidate`."""
    size_text = format_count(metadata["bytes"], "byte")
    notes = [
        f"The code takes {size_text} per row; the embedding takes {metadata['float_bytes']:,}."
    ]
    explained_variance = metadata["explained_variance"]
    if explained_variance is not None:
        notes.append(f"It explains {explained_variance:.0%} of the whitened embedding's variance.")
    if has_control_loss:
        baseline_label = format_baseline_label(candidate.group.mean_run)
        notes.append(
            f"`kept` is relative to the control (method {CONTROL}), whose difference from the "
            f"baseline ({baseline_label}) is not due to quantization."
        )
    if "distance" in metadata:
        notes.append(f"Search distance: {metadata['distance']}.")
    return notes


def _make_source_notes(
    dataset_title: str, candidate: Candidate, checks: list[FlatRecord]
) -> list[str]:
    """Describe the data, runs and noise that the verdict is based on."""
    notes = [f"Data: {dataset_title}."]
    run_count = len(candidate.group.runs)
    if run_count > 1:
        notes.append(f"Scores are means of {run_count} runs; `this run` is the best on validation.")
    noise_labels = dict.fromkeys(check["noise"] for check in checks if check["low"] is not None)
    if noise_labels:
        notes.append(f"Intervals include {'; '.join(noise_labels)}.")
    if candidate.group.mean_run["stale"]:
        notes.append("The run is stale: binexp has changed since it finished.")
    return notes


def compare_runs(results: RunResults, run_a: FlatRecord, run_b: FlatRecord) -> Table:
    """Return the paired difference in test BSS for each outcome, over the seeds that both have.

    Raises
    ------
    InputError
        If a run failed, or the runs differ in their test rows or have no outcome in common.
    """
    outcomes = _get_shared_outcomes(results, run_a, run_b)
    runs_a, runs_b = _pair_replicates(
        find_replicates(run_a, results), find_replicates(run_b, results)
    )
    mean_run_a = make_replicate_group(runs_a, results).mean_run
    mean_run_b = make_replicate_group(runs_b, results).mean_run
    block_errors = BlockErrors(results, [*runs_a, *runs_b])
    records = []
    for outcome in outcomes:
        (difference,) = block_errors.estimate_differences([(runs_a, runs_b)], outcome)
        records.append(
            {
                "outcome": outcome,
                "a": mean_run_a[f"test_bss.{outcome}"],
                "b": mean_run_b[f"test_bss.{outcome}"],
                "difference": difference.estimate,
                "low": difference.low,
                "high": difference.high,
                "answer": _classify_difference(difference),
                "noise": difference.noise,
                "seeds": len(runs_a),
            }
        )

    options_a = results.records_by_id[runs_a[0]["id"]].options
    options_b = results.records_by_id[runs_b[0]["id"]].options
    differing_options = {
        name: [options_a.get(name), options_b.get(name)]
        for name in options_a | options_b
        if options_a.get(name) != options_b.get(name)
    }
    notes = []
    for letter, run, options in (("A", run_a, options_a), ("B", run_b, options_b)):
        stale_text = ", stale" if run["stale"] else ""
        option_text = format_assignments({name: options.get(name) for name in differing_options})
        notes.append(f"{letter}: run {results.get_short_id(run)}{stale_text}: {option_text or '-'}")
    noise_labels = dict.fromkeys(record["noise"] for record in records)
    notes.append(f"Paired on {format_count(len(runs_a), 'seed')}: {'; '.join(noise_labels)}.")
    return Table(
        columns=COMPARE_COLUMNS,
        records=records,
        title=f"A against B: {format_dataset_title(results.get_dataset_info(run_a))}",
        notes=notes,
        metadata={"run_a": run_a["id"], "run_b": run_b["id"], "differing": differing_options},
    )


def _get_shared_outcomes(results: RunResults, run_a: FlatRecord, run_b: FlatRecord) -> list[str]:
    """Return the outcomes of both runs, or raise `InputError` if the runs are not comparable."""
    for run in (run_a, run_b):
        if run["status"] != DONE:
            raise InputError(f"run {run['id']} failed, so it has no score: {run['error']}")
    dataset_a = results.get_dataset_info(run_a)
    dataset_b = results.get_dataset_info(run_b)
    prefix = f"cannot compare runs {results.get_short_id(run_a)} and {results.get_short_id(run_b)}"
    if dataset_a["test_digest"] != dataset_b["test_digest"]:
        raise InputError(f"{prefix}: they have different test rows or labels")
    names_b = {outcome["name"] for outcome in dataset_b["outcomes"]}
    names = [outcome["name"] for outcome in dataset_a["outcomes"] if outcome["name"] in names_b]
    if not names:
        raise InputError(f"{prefix}: they share no outcome; `binexp table` shows their recall")
    return names


def _pair_replicates(
    runs_a: list[FlatRecord], runs_b: list[FlatRecord]
) -> tuple[list[FlatRecord], list[FlatRecord]]:
    """Return lists of equal length that are paired by seed or, if none is shared, by position.

    Each argument starts with the run that the user named. If those two are replicates or repeats
    of one configuration, only they are compared.
    """
    if runs_a[0]["key"] in {run["key"] for run in runs_b}:
        return runs_a[:1], runs_b[:1]
    runs_b_by_seed = {run["seed"]: run for run in runs_b}
    paired_runs_a = [run for run in runs_a if run["seed"] in runs_b_by_seed]
    if paired_runs_a:
        return paired_runs_a, [runs_b_by_seed[run["seed"]] for run in paired_runs_a]
    pair_count = min(len(runs_a), len(runs_b))
    return runs_a[:pair_count], runs_b[:pair_count]


def _classify_difference(difference: Interval) -> str:
    """Return the `answer` of `compare` for the interval of A - B."""
    if difference.low is None or difference.high is None:
        return difference.noise
    if difference.low > 0:
        return "A is better"
    if difference.high < 0:
        return "B is better"
    return "within noise"
