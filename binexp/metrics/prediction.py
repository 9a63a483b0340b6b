"""Weighted metrics of an outcome's predictions: skill, accuracy, log loss, AUC and calibration.

The Brier skill score (BSS) is relative to the class frequencies of the scored rows. For a numeric
outcome it equals R². Predictions have shape (row_count, output_count): a probability for each
class, the probability of the positive class of a binary outcome, or a standardized number.
"""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from binexp.core.outcomes import NumericOutcome, Outcome, RowSelector
from binexp.data.dataset import Dataset
from binexp.exceptions import DivergenceError
from binexp.options import EVALUATION_SPLITS

MIN_REFERENCE_ERROR = 1e-30  # A teacher's predictions, unlike labels, can be constant.
MIN_PROBABILITY = 1e-7  # For a smaller p, float32 cannot distinguish 1 - p from 1.
# Reliability bins are uniform in the logit, so they are narrower near the probabilities 0 and 1,
# where the predictions of rare events concentrate.
RELIABILITY_BIN_SIZE = 0.5
RELIABILITY_BINS_PER_SIDE = 14
MIN_MEAN_Z_SCORE = 10  # A calibration ratio to a numeric mean that is closer to 0 is too noisy.


class BrierSkillScorer:
    """Computes the BSS of predictions of `outcome` on the rows `row_selector`, in float64."""

    def __init__(self, outcome: Outcome, row_selector: RowSelector) -> None:
        self.y_true = outcome.get_y_true(row_selector).double()  # (row_count, output_count)
        self.weights = outcome.weights[row_selector].double()
        mean_predictions = outcome.compute_mean(row_selector).expand_as(self.y_true)
        self.reference_errors = self.compute_errors(mean_predictions)
        self.total_reference_error = max(float(self.reference_errors.sum()), MIN_REFERENCE_ERROR)

    def __call__(self, predictions: Tensor) -> float:
        return 1 - float(self.compute_errors(predictions).sum()) / self.total_reference_error

    def compute_errors(self, predictions: Tensor) -> Tensor:
        """Return each row's weighted squared error."""
        return (predictions - self.y_true).square_().sum(dim=1).mul_(self.weights)

    def compute_accuracy(self, predictions: Tensor) -> float:
        """Return the weighted fraction of rows whose most probable class is correct."""
        is_correct = _predict_classes(predictions) == _predict_classes(self.y_true)
        return float(self.weights @ is_correct.double() / self.weights.sum())


def _predict_classes(probabilities: Tensor) -> Tensor:
    if probabilities.shape[1] == 1:
        return probabilities[:, 0] > 0.5
    return probabilities.argmax(dim=1)


class ClassificationScorer:
    """Computes the weighted log loss and AUC of predicted probabilities for fixed `labels`.

    scikit-learn has both, but is slow to import.
    """

    def __init__(self, labels: np.ndarray, weights: np.ndarray) -> None:
        self.labels = labels.astype(np.intp)
        self.weights = weights / weights.sum()
        self.present_classes = np.unique(self.labels[weights > 0])

    def compute_log_loss(self, probabilities: np.ndarray) -> float:
        if probabilities.shape[1] == 1:
            likelihoods = np.abs(probabilities[:, 0] - (self.labels == 0))
        else:
            likelihoods = np.take_along_axis(probabilities, self.labels[:, None], axis=1)[:, 0]
        return -float((self.weights * np.log(np.maximum(likelihoods, MIN_PROBABILITY))).sum())

    def compute_auc(self, probabilities: np.ndarray) -> float:
        """Return the ROC AUC. For a multiclass outcome, it is the one-vs-rest macro average."""
        if probabilities.shape[1] == 1:
            return self._compute_binary_auc(probabilities[:, 0], self.labels == 1)
        return fmean(
            self._compute_binary_auc(probabilities[:, class_id], self.labels == class_id)
            for class_id in self.present_classes
        )

    def _compute_binary_auc(self, scores: np.ndarray, is_positive: np.ndarray) -> float:
        """Return the probability that a positive scores above a negative. Ties count as 1/2."""
        order = scores.argsort()
        scores = scores[order]
        is_positive = is_positive[order]
        weights = self.weights[order]
        # Element i is the weight of the negatives among the i lowest scores.
        negative_sums = np.append(0, np.cumsum(weights * ~is_positive))
        positive_scores = scores[is_positive]
        positive_weights = weights[is_positive]
        weights_below = negative_sums[scores.searchsorted(positive_scores)]
        weights_at_or_below = negative_sums[scores.searchsorted(positive_scores, "right")]
        concordant_weight = (positive_weights * (weights_below + weights_at_or_below)).sum() / 2
        return float(concordant_weight / positive_weights.sum() / negative_sums[-1])


@dataclass(frozen=True)
class PredictionScores:
    """Everything that the ledger stores about one model's predictions of one outcome."""

    metrics: dict[str, dict[str, float]]  # by split, then by metric name
    block_errors: dict[str, np.ndarray]  # by evaluation split, each block's weighted squared error
    reliability: list[list[float]]  # [weight, mean prediction, mean label] of each test bin


class OutcomeEvaluator:
    """Computes all metrics of predictions of `outcome`, on every split of `dataset`."""

    def __init__(self, outcome: Outcome, dataset: Dataset) -> None:
        self.outcome = outcome
        self.block_edges: dict[str, np.ndarray] = {}
        self.row_slices: dict[str, slice] = {}
        self.skill_scorers: dict[str, BrierSkillScorer] = {}
        self.reference_block_errors: dict[str, np.ndarray] = {}
        for split in ("train", *EVALUATION_SPLITS):
            # The "train" metrics are computed on the rows that heads fit on.
            source_split = dataset.head_split if split == "train" else split
            self.block_edges[split] = dataset.block_edges[source_split]
            self.row_slices[split] = dataset.get_slice(source_split)
            scorer = BrierSkillScorer(outcome, self.row_slices[split])
            self.skill_scorers[split] = scorer
            self.reference_block_errors[split] = self.sum_by_block(split, scorer.reference_errors)

        # Subsets of the test rows, by metric name. A subset with constant labels has no score.
        self.test_subsets: dict[str, tuple[Tensor, BrierSkillScorer]] = {}
        for name, mask in (("seen_bss", ~dataset.is_unseen), ("unseen_bss", dataset.is_unseen)):
            row_indices = self.row_slices["test"].start + mask.nonzero()[:, 0]
            if dataset.columns and outcome.has_distinct_labels(row_indices):
                self.test_subsets[name] = (row_indices, BrierSkillScorer(outcome, row_indices))

    def __call__(self, predictions: Tensor) -> PredictionScores:
        """Score `predictions` for all rows of the dataset.

        Raise `DivergenceError` if a scored prediction is not finite.
        """
        block_errors = {}
        metrics = {}
        for split, row_slice in self.row_slices.items():
            block_errors[split] = self._compute_block_errors(predictions[row_slice], split)
            metrics[split] = _compute_bss(block_errors[split], self.reference_block_errors[split])
        reliability = {}
        for split in EVALUATION_SPLITS:
            split_predictions = predictions[self.row_slices[split]]
            reliability[split] = self._compute_reliability(split_predictions, split)
            metrics[split] |= self._compute_secondary_metrics(
                split_predictions, split, reliability[split]
            )
        for name, (row_indices, scorer) in self.test_subsets.items():
            metrics["test"][name] = scorer(predictions.index_select(0, row_indices))
        return PredictionScores(
            metrics=metrics,
            block_errors={split: block_errors[split] for split in EVALUATION_SPLITS},
            reliability=reliability["test"].tolist(),
        )

    def sum_by_block(self, split: str, values: Tensor) -> np.ndarray:
        """Sum `values`, which has a row for each row of `split`, within each block."""
        edges = self.block_edges[split]
        return np.add.reduceat(values.numpy(), edges[:-1] - edges[0])

    @cached_property
    def _classification_scorers(self) -> dict[str, ClassificationScorer]:
        return {
            split: ClassificationScorer(
                labels=self.outcome.values[self.row_slices[split]].numpy(),
                weights=self.skill_scorers[split].weights.numpy(),
            )
            for split in EVALUATION_SPLITS
        }

    def _compute_block_errors(self, predictions: Tensor, split: str) -> np.ndarray:
        errors = self.sum_by_block(split, self.skill_scorers[split].compute_errors(predictions))
        if not np.isfinite(errors).all():
            raise DivergenceError(
                f"the {split} predictions of {self.outcome.name!r} are not finite"
            )
        return errors

    def _compute_reliability(self, predictions: Tensor, split: str) -> Tensor:
        """Return (bin_count, 3): the weight, mean prediction and mean label of each nonempty bin.

        A multiclass outcome is binned by its most probable class, and a numeric outcome in steps
        of 1/4 standard deviation.
        """
        scorer = self.skill_scorers[split]
        if predictions.shape[1] > 1:
            predicted, class_ids = predictions.max(dim=1)
            observed = scorer.y_true.gather(1, class_ids[:, None])[:, 0]
        else:
            predicted = predictions[:, 0]
            observed = scorer.y_true[:, 0]
        positions = predicted.logit(eps=1e-6) if self.outcome.classes else 2 * predicted
        bin_ids = (positions / RELIABILITY_BIN_SIZE).ceil_()
        bin_ids = bin_ids.clamp_(-RELIABILITY_BINS_PER_SIDE, RELIABILITY_BINS_PER_SIDE + 1).long()
        bin_ids += RELIABILITY_BINS_PER_SIDE
        bin_weights = bin_ids.bincount(scorer.weights)
        mean_predicted = bin_ids.bincount(scorer.weights * predicted) / bin_weights
        mean_observed = bin_ids.bincount(scorer.weights * observed) / bin_weights
        return torch.stack([bin_weights, mean_predicted, mean_observed], dim=1)[bin_weights > 0]

    def _compute_secondary_metrics(
        self, predictions: Tensor, split: str, reliability: Tensor
    ) -> dict[str, float]:
        """Return the metrics other than BSS. `reliability` is from `_compute_reliability`."""
        scorer = self.skill_scorers[split]
        bin_weights, bin_predictions, bin_labels = reliability.T
        total_weight = bin_weights.sum()
        calibration_error = float(bin_weights @ (bin_predictions - bin_labels).abs() / total_weight)
        predicted_means = scorer.weights @ predictions.double() / total_weight
        observed_means = scorer.weights @ scorer.y_true / total_weight
        # The calibration ratio is that of the class with the largest bias, among those that occur.
        class_id = ((predicted_means - observed_means).abs() * (observed_means != 0)).argmax()
        predicted_mean = float(predicted_means[class_id])
        observed_mean = float(observed_means[class_id])

        if isinstance(self.outcome, NumericOutcome):
            absolute_errors = (predictions - scorer.y_true)[:, 0].abs()
            mae = float(scorer.weights @ absolute_errors / total_weight)
            scale = self.outcome.scale
            metrics = {"mae": scale * mae, "calibration_error": scale * calibration_error}
            offset = self.outcome.center / scale  # Adding it undoes the centering.
            if abs(observed_mean + offset) * len(predictions) ** 0.5 > MIN_MEAN_Z_SCORE:
                metrics["calibration_ratio"] = (predicted_mean + offset) / (observed_mean + offset)
            return metrics

        classification_scorer = self._classification_scorers[split]
        metrics = {
            "accuracy": scorer.compute_accuracy(predictions),
            "log_loss": classification_scorer.compute_log_loss(predictions.numpy()),
            "auc": classification_scorer.compute_auc(predictions.numpy()),
            "calibration_error": calibration_error,
        }
        if observed_mean:
            metrics["calibration_ratio"] = predicted_mean / observed_mean
        return metrics


def _compute_bss(block_errors: np.ndarray, reference_errors: np.ndarray) -> dict[str, float]:
    """Return the BSS, and its standard error over blocks by the delta method for a ratio."""
    block_count = len(block_errors)
    ratio = block_errors.sum() / reference_errors.sum()
    residuals = block_errors - ratio * reference_errors
    variance = np.square(residuals).sum() * block_count / max(block_count - 1, 1)
    return {"bss": float(1 - ratio), "bss_se": float(np.sqrt(variance) / reference_errors.sum())}
