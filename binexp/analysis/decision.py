"""The rule that selects a code. It reads only validation scores.

`best`, the mark in `table`, the plots and the report all show the result of `choose_code`. A code's
references are its controls if the sweep has them, and otherwise its baselines.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from binexp.analysis.data_warnings import is_sample_too_small
from binexp.analysis.grouping import DatasetResults, ReplicateGroup, group_replicates
from binexp.analysis.intervals import BlockErrors
from binexp.analysis.results import SIGNIFICANT_Z_SCORE, RunResults, divide_skill
from binexp.exceptions import InputError
from binexp.options import CONTROL, RANKING_RECALL, REFERENCE_METHODS
from binexp.records import FlatRecord

# An outcome ranks codes if its reference BSS is this many standard errors above 0. Below that, the
# `kept` of a code that loses a tenth of the BSS has a 95% margin of about 12 points or more.
MIN_RANKING_Z_SCORE = 5.0
MIN_STANDARD_ERROR = 1e-12  # avoids division by 0


@dataclass(frozen=True, eq=False)
class Candidate:
    """The replicates of a code, and the reference of each."""

    group: ReplicateGroup
    references: list[FlatRecord]
    # The references' validation BSS divided by that of the dataset's best encoder and protocol.
    relative_reference_bss: float = 1.0

    @property
    def bit_count(self) -> int:
        return int(self.group.mean_run["hashes"])

    def compute_kept(self, outcome: str, split: str) -> float | None:
        """Return the code's BSS divided by the references', or None if theirs is not significant.

        Without a target, `outcome` is `RANKING_RECALL` and the result is that recall.
        """
        mean_run = self.group.mean_run
        if mean_run["target"] is None:
            return float(mean_run[f"val_{RANKING_RECALL}" if split == "val" else RANKING_RECALL])
        reference_bss = _compute_mean(self.references, f"{split}_bss.{outcome}")
        standard_error = _compute_mean(self.references, f"{split}_bss_se.{outcome}")
        return divide_skill(mean_run[f"{split}_bss.{outcome}"], reference_bss, standard_error)

    def compute_min_kept(self, outcomes: list[str], split: str) -> float | None:
        """Return the lowest `kept` among `outcomes`, or None if any is undefined."""
        fractions = [self.compute_kept(outcome, split) for outcome in outcomes]
        return None if None in fractions else min(fractions, default=None)  # type: ignore[type-var]

    def split_runs(self) -> list["Candidate"]:
        """Return a separate candidate for each replicate."""
        triples = zip(self.group.runs, self.group.baselines, self.references, strict=True)
        return [
            Candidate(ReplicateGroup([run], [baseline], run), [reference])
            for run, baseline, reference in triples
        ]


@dataclass(frozen=True, kw_only=True)
class Decision:
    """The code that `choose_code` selected on one dataset, and the basis of the selection."""

    dataset: DatasetResults
    keep: float
    ranking_outcomes: list[str]  # their validation `kept` must reach `keep`
    noisy_outcomes: list[str]  # too noisy to rank codes, unless all outcomes are
    # Each code's lowest validation `kept`, multiplied by its `relative_reference_bss`.
    scores: dict[Candidate, float]
    selected_candidate: Candidate | None = None  # the closest code, if none reaches `keep`
    selected_replicate: Candidate | None = None  # the run of `selected_candidate` to export
    # The code that `ranking_outcomes` alone would select, and the noisy outcomes that reject it
    # because their entire validation interval is below `keep`.
    rejected_candidate: Candidate | None = None
    rejecting_outcomes: tuple[str, ...] = ()

    @property
    def deciding_outcomes(self) -> list[str]:
        return [*self.ranking_outcomes, *self.rejecting_outcomes]

    @property
    def is_reached(self) -> bool:
        """Whether the selected code reaches `keep` on validation."""
        return (
            self.selected_candidate is not None
            and self.scores[self.selected_candidate] >= self.keep
        )

    @property
    def selected_run(self) -> FlatRecord | None:
        """The flat record of `selected_replicate`."""
        return self.selected_replicate.group.runs[0] if self.selected_replicate else None


def choose_code(dataset: DatasetResults, keep: float, results: RunResults) -> Decision:
    """Select the shortest code that keeps the fraction `keep` of each outcome's validation BSS."""
    if not 0 < keep <= 1:
        raise InputError(f"--keep must be above 0 and at most 1, such as 0.99, not {keep:g}")
    candidates = _list_candidates(dataset, results)
    ranking_outcomes, noisy_outcomes, veto_outcomes = _classify_outcomes(dataset, candidates)
    scores = {}
    for candidate in candidates:
        min_kept = candidate.compute_min_kept(ranking_outcomes, "val")
        if min_kept is not None:
            scores[candidate] = min_kept * candidate.relative_reference_bss
    decision = Decision(
        dataset=dataset,
        keep=keep,
        ranking_outcomes=ranking_outcomes,
        noisy_outcomes=noisy_outcomes,
        scores=scores,
    )
    if not scores:
        return decision

    selected = _select_code(scores, keep)
    if (
        veto_outcomes
        and _find_significant_losses([selected], veto_outcomes, keep, results)[selected]
    ):
        losses = _find_significant_losses(list(scores), veto_outcomes, keep, results)
        for candidate, kept_by_outcome in losses.items():
            scores[candidate] = min([scores[candidate], *kept_by_outcome.values()])
        decision = replace(
            decision,
            scores=scores,
            rejected_candidate=selected,
            rejecting_outcomes=tuple(losses[selected]),
        )
        selected = _select_code(scores, keep)
    replicate = _select_replicate(selected, ranking_outcomes, keep)
    return replace(decision, selected_candidate=selected, selected_replicate=replicate)


def _select_code(scores: dict[Candidate, float], keep: float) -> Candidate:
    """Return the shortest code whose score reaches `keep`, or else the highest-scoring code."""
    sufficient_candidates = [candidate for candidate, score in scores.items() if score >= keep]
    if sufficient_candidates:
        return min(
            sufficient_candidates, key=lambda candidate: (candidate.bit_count, -scores[candidate])
        )
    return max(scores, key=lambda candidate: (scores[candidate], -candidate.bit_count))


def _select_replicate(candidate: Candidate, outcomes: list[str], keep: float) -> Candidate:
    """Return the replicate with the highest validation BSS among those that reach `keep`.

    Ranking by `kept` alone would favor the replicate with the weakest reference.
    """

    def get_sort_key(replicate: Candidate) -> tuple[float, float]:
        min_kept = replicate.compute_min_kept(outcomes, "val") or 0
        run = replicate.group.mean_run
        total_bss = sum(run.get(f"val_bss.{outcome}", min_kept) for outcome in outcomes)
        return min(min_kept, keep), total_bss

    return max(candidate.split_runs(), key=get_sort_key)


def _find_significant_losses(
    candidates: list[Candidate], outcomes: list[str], keep: float, results: RunResults
) -> dict[Candidate, dict[str, float]]:
    """Return, by code and outcome, each validation `kept` whose entire interval is below `keep`."""
    pairs = [(candidate.group.runs, candidate.references) for candidate in candidates]
    all_runs = [run for runs, references in pairs for run in (*runs, *references)]
    # Seed noise would widen an unstable code's interval, so it could pass where a better one fails.
    block_errors = BlockErrors(results, all_runs, "val", ignore_seed_noise=True)
    losses: dict[Candidate, dict[str, float]] = {candidate: {} for candidate in candidates}
    for outcome in outcomes:
        differences = block_errors.estimate_differences(pairs, outcome, reference_scale=keep)
        for candidate, difference in zip(candidates, differences, strict=True):
            kept = candidate.compute_kept(outcome, "val")
            if kept is not None and difference.high is not None and difference.high < 0:
                losses[candidate][outcome] = kept
    return losses


def _list_candidates(dataset: DatasetResults, results: RunResults) -> list[Candidate]:
    """Return the finished codes of `dataset`. Stale codes are included only if all are stale."""
    groups = dataset.groups
    if not dataset.is_averaged:
        groups = group_replicates([run for group in groups for run in group.runs], results)
    groups = [
        group
        for group in groups
        if group.is_paired and group.mean_run["method"] not in REFERENCE_METHODS
    ]
    groups = [group for group in groups if not group.mean_run["stale"]] or groups
    references_by_group = {
        group: [results.find_control(run) or results.get_baseline(run) for run in group.runs]
        for group in groups
    }
    all_references = {run["id"]: run for runs in references_by_group.values() for run in runs}
    relative_bss = _compute_relative_bss(list(all_references.values()), dataset.outcomes, results)
    return [
        Candidate(group, references, relative_bss[references[0]["id"]])
        for group, references in references_by_group.items()
    ]


def _compute_relative_bss(
    references: list[FlatRecord], outcomes: list[str], results: RunResults
) -> dict[str, float]:
    """Map each reference's id to its configuration's validation BSS, divided by the maximum.

    Without this factor the weakest encoder or protocol would win, as its BSS is easiest to keep.
    """
    bss_by_config: dict[str, dict[str, float]] = defaultdict(dict)  # inner keys are run ids
    for run in references:
        bss = _sum_val_bss(run, outcomes)
        if run["method"] == CONTROL and not run["baseline"]:
            # A control can exceed a `dense` baseline only by noise.
            bss = min(bss, _sum_val_bss(results.get_baseline(run), outcomes))
        bss_by_config[results.get_config_key(run)][run["id"]] = bss
    mean_bss: dict[str, float] = {}
    for bss_by_run_id in bss_by_config.values():
        mean_bss |= dict.fromkeys(bss_by_run_id, fmean(bss_by_run_id.values()))
    max_bss = max(mean_bss.values(), default=0)
    return {run_id: bss / max_bss if max_bss > 0 else 1.0 for run_id, bss in mean_bss.items()}


def _sum_val_bss(run: FlatRecord, outcomes: list[str]) -> float:
    return sum(max(run[f"val_bss.{outcome}"], 0) for outcome in outcomes)


def _classify_outcomes(
    dataset: DatasetResults, candidates: list[Candidate]
) -> tuple[list[str], list[str], list[str]]:
    """Return `(ranking_outcomes, noisy_outcomes, veto_outcomes)`.

    If all outcomes are noisy, the first whose reference BSS is significant ranks the codes. A veto
    outcome has a significant reference BSS but does not rank; it can only reject a code.
    """
    outcomes = dataset.outcomes
    if not outcomes:
        return [RANKING_RECALL], [], []
    references_by_ids = {
        tuple(run["id"] for run in candidate.references): candidate.references
        for candidate in candidates
    }
    noisy_outcomes = []
    significant_outcomes = []
    for outcome in outcomes:
        z_scores = [_compute_z_score(runs, outcome) for runs in references_by_ids.values()]
        max_z_score = max(z_scores, default=0)
        has_small_sample = is_sample_too_small(dataset.dataset_info, outcome, "val")
        if max_z_score < MIN_RANKING_Z_SCORE or has_small_sample:
            noisy_outcomes.append(outcome)
        if max_z_score > SIGNIFICANT_Z_SCORE:
            significant_outcomes.append(outcome)
    precise_outcomes = [outcome for outcome in outcomes if outcome not in noisy_outcomes]
    ranking_outcomes = precise_outcomes or significant_outcomes[:1]
    veto_outcomes = [outcome for outcome in significant_outcomes if outcome not in ranking_outcomes]
    return ranking_outcomes, noisy_outcomes, veto_outcomes


def _compute_z_score(runs: list[FlatRecord], outcome: str) -> float:
    """Return the mean validation BSS of `runs` divided by its standard error (rows and seeds)."""
    scores = [run[f"val_bss.{outcome}"] for run in runs]
    row_error = _compute_mean(runs, f"val_bss_se.{outcome}")
    seed_error = stdev(scores) / len(scores) ** 0.5 if len(scores) > 1 else 0
    return fmean(scores) / max(math.hypot(row_error, seed_error), MIN_STANDARD_ERROR)


def _compute_mean(runs: list[FlatRecord], field: str) -> float:
    return sum(run[field] for run in runs) / len(runs)
