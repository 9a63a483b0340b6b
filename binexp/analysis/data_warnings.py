"""Warnings about data that limits the scores: small samples, base rate drift and unseen ids."""

from binexp.exceptions import format_name_list
from binexp.options import EVALUATION_SPLITS, LABEL_CORRUPTION_NAMES
from binexp.records import DatasetInfo, FlatRecord, OutcomeInfo, SplitInfo
from binexp.utils.formatting import format_count

# With fewer rows or blocks, a standard error is unreliable.
MIN_SAMPLE_SIZE = 30
# Base rates drift if their difference exceeds both of these bounds.
MIN_DRIFT_Z_SCORE = 4
MIN_RELATIVE_DRIFT = 0.1  # as a fraction of the minority class's rate


def get_data_warnings(dataset_info: DatasetInfo, baseline: FlatRecord | None = None) -> list[str]:
    """Return the warnings for a dataset. They include the BSS of `baseline` on unseen values."""
    has_label_corruption = any(name in dataset_info["options"] for name in LABEL_CORRUPTION_NAMES)
    warnings = []
    for outcome in dataset_info["outcomes"]:
        warnings += _get_sample_size_warnings(outcome)
        warnings += _get_drift_warnings(outcome, has_label_corruption)
    return warnings + _get_unseen_id_warnings(dataset_info, baseline or {})


def is_sample_too_small(dataset_info: DatasetInfo, outcome_name: str, split: str) -> bool:
    """Return whether the effective sample of an outcome in `split` is below `MIN_SAMPLE_SIZE`."""
    outcome = next(info for info in dataset_info["outcomes"] if info["name"] == outcome_name)
    row_count, _ = _count_effective_rows(outcome, split)
    return row_count < MIN_SAMPLE_SIZE


def _count_effective_rows(outcome: OutcomeInfo, split: str) -> tuple[int, str]:
    """Return `(row_count, description)` of the effective sample in `split`.

    That is the minority class of a binary outcome, the rows outside the majority class of a
    multiclass outcome, and otherwise all labeled rows.
    """
    split_info = outcome["splits"][split]
    labeled_count = split_info["labelled"]
    if outcome["kind"] == "binary":
        positive_count = split_info["positives"]
        return min((positive_count, "positives"), (labeled_count - positive_count, "negatives"))
    if outcome["kind"] == "multiclass":
        minority_count = round(labeled_count * (1 - split_info["base_rate"]))
        return minority_count, "rows outside the majority class"
    return labeled_count, "rows"


def _get_sample_size_warnings(outcome: OutcomeInfo) -> list[str]:
    small_samples = []
    for split in EVALUATION_SPLITS:
        row_count, description = _count_effective_rows(outcome, split)
        if row_count < MIN_SAMPLE_SIZE:
            small_samples.append(f"{row_count} {description} in {split}")
    if not small_samples:
        return []
    return [
        f"{outcome['name']} has {' and '.join(small_samples)}; "
        f"ranking runs needs at least {MIN_SAMPLE_SIZE}."
    ]


def _get_drift_warnings(outcome: OutcomeInfo, has_label_corruption: bool) -> list[str]:
    # Label corruption changes the base rate of the training rows on purpose.
    splits = {
        split: split_info
        for split, split_info in outcome["splits"].items()
        if split in EVALUATION_SPLITS or not has_label_corruption
    }
    if not (outcome["classes"] and _has_drift(list(splits.values()))):
        return []
    rates = ", ".join(f"{split} {info['base_rate']:.2%}" for split, info in splits.items())
    return [f"The base rate of {outcome['name']} drifts: {rates}."]


def _has_drift(splits: list[SplitInfo]) -> bool:
    lowest, *_, highest = sorted(splits, key=lambda split: split["base_rate"])
    difference = highest["base_rate"] - lowest["base_rate"]
    mean_rate = (highest["base_rate"] + lowest["base_rate"]) / 2
    variance = mean_rate * (1 - mean_rate) * (1 / lowest["labelled"] + 1 / highest["labelled"])
    minority_rate = min(mean_rate, 1 - mean_rate)
    return bool(
        difference > max(MIN_DRIFT_Z_SCORE * variance**0.5, MIN_RELATIVE_DRIFT * minority_rate)
    )


def _get_unseen_id_warnings(dataset_info: DatasetInfo, baseline: FlatRecord) -> list[str]:
    """Describe how well the test split covers ids that do not occur in training."""
    unseen_counts = dataset_info["unseen_ids"]
    untested_columns = [name for name, count in unseen_counts.items() if count < MIN_SAMPLE_SIZE]
    warnings = []
    if untested_columns:
        max_count = max(unseen_counts[name] for name in untested_columns)
        count_text = f"at most {format_count(max_count, 'row')}" if max_count else "no rows"
        warnings.append(
            f"The test split has {count_text} with an unseen {format_name_list(untested_columns)}, "
            "so the scores apply only to values seen in training; "
            f"pass --split group:{untested_columns[0]} to score unseen values."
        )
    if len(untested_columns) < len(unseen_counts):
        unseen_bss = baseline.get("test_unseen_bss")
        if unseen_bss is None:
            detail = "see `table --metric unseen`"
        else:
            detail = f"the baseline's BSS on them is {unseen_bss:.4f}"
        warnings.append(
            f"{dataset_info['unseen_share']:.1%} of test rows have an unseen value; {detail}."
        )
    return warnings
