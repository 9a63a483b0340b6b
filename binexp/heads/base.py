"""Fitted heads, their results, and the validation score that stops their training."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn.functional import silu

from binexp.codes.packed import LinearOperator
from binexp.core.outcomes import Outcome
from binexp.core.serialization import Artifact
from binexp.data.dataset import Dataset
from binexp.metrics.prediction import BrierSkillScorer, PredictionScores
from binexp.nn.trainer import EarlyStopping
from binexp.options import HeadOptions

# With no label noise to overfit, a distilled head's score can rise by ever smaller amounts for
# a hundred epochs. Gains below this fraction of the score do not extend its training.
DISTILLATION_TOLERANCE = 3e-3


@dataclass(frozen=True, eq=False)
class Head(Artifact):
    """A sequence of affine layers with SiLU between them. A linear head has one layer.

    Parameters
    ----------
    weights
        For each layer, a matrix of shape (input_count, output_count).
    biases
        For each layer, a vector of shape (output_count,).
    """

    weights: list[Tensor]
    biases: list[Tensor]

    def compute_logits(self, operator: LinearOperator) -> Tensor:
        """Return the logits of the rows of `operator`, of shape (row_count, output_count)."""
        activations = operator.matmat(self.weights[0]) + self.biases[0]
        for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            activations = torch.addmm(bias, silu(activations), weight)
        return activations

    def compose_affine(self, center: Tensor, transform: Tensor | None = None) -> "Head":
        """Return a head `g` such that `g(x)` equals this head of `(x - center) @ transform`."""
        weights = self.weights[0].double()
        if transform is not None:
            weights = transform.double() @ weights
        bias = self.biases[0] - (center.double() @ weights).float()
        return Head([weights.float(), *self.weights[1:]], [bias, *self.biases[1:]])


@dataclass(frozen=True, eq=False)
class MLPWarmStart(Artifact):
    """An MLP head on the embedding, in a form that can initialize an MLP head on any code."""

    preactivations: Tensor  # (row_count, unit_count), for `DesignMatrix.warm_start_slice`
    output_weights: Tensor  # (unit_count, output_count)
    output_bias: Tensor  # (output_count,)

    @staticmethod
    def from_head(head: Head, vectors: Tensor) -> "MLPWarmStart":
        preactivations = torch.addmm(head.biases[0], vectors, head.weights[0])
        return MLPWarmStart(preactivations, head.weights[1], head.biases[1])

    @property
    def unit_count(self) -> int:
        """The number of hidden units."""
        return len(self.output_weights)


@dataclass(frozen=True)
class OutcomeResult:
    """The scores and the training history of one outcome in one run. See `HeadFit`."""

    scores: PredictionScores
    curve: list[float]
    best_epoch: int | None
    live_bits: int | None


OutcomeResults = dict[str, OutcomeResult]  # Keyed by outcome name.


@dataclass(frozen=True, eq=False)
class HeadFit(Artifact):
    """The predictions for one outcome, with the head that computed them.

    Parameters
    ----------
    logits
        The logits of every row of the dataset, of shape (row_count, output_count).
    curve
        The validation BSS after each epoch.
    best_epoch
        The 1-based epoch whose weights were kept.
    live_bits
        For a linear head on a code, the number of input columns with a nonzero weight.
    head
        The fitted head, or None if `logits` come from the encoder or from the user's model.
    """

    logits: Tensor
    curve: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    live_bits: int | None = None
    head: Head | None = None

    def to_result(self, scores: PredictionScores) -> OutcomeResult:
        return OutcomeResult(scores, self.curve, self.best_epoch, self.live_bits)


@dataclass(frozen=True, eq=False)
class BaselinePredictions(Artifact):
    """The baseline of every outcome. All three dicts are keyed by outcome name.

    Parameters
    ----------
    fits
        The predictions that codes are compared with.
    calibrated_logits
        The teacher's logits, for each outcome whose baseline is the user's model.
    warm_starts
        The MLP head on the embedding, for each outcome that needs a hidden layer.
    """

    fits: dict[str, HeadFit]
    calibrated_logits: dict[str, Tensor]
    warm_starts: dict[str, MLPWarmStart]

    def get_teacher_logits(self, outcome_name: str) -> Tensor:
        """Return the distillation targets of every row: the baseline's logits, calibrated."""
        return self.calibrated_logits.get(outcome_name, self.fits[outcome_name].logits)

    def attach_teacher(self, outcome: Outcome, dataset: Dataset) -> Outcome:
        """Return `outcome` with the teacher's predictions as the labels of all but test rows."""
        non_test_row_count = dataset.get_slice("val").stop
        return outcome.with_soft_targets(self.get_teacher_logits(outcome.name)[:non_test_row_count])


class Validator:
    """Scores predictions of the rows in `val_slice` against the head's training targets.

    The targets of a distilled head are the teacher's predictions. The labels of a rare event are
    so noisy that early stopping on them would select an epoch almost at random.
    """

    def __init__(self, outcome: Outcome, val_slice: slice) -> None:
        self.outcome = outcome
        self.label_scorer = BrierSkillScorer(replace(outcome, teacher_logits=None), val_slice)
        self.teacher_scorer: BrierSkillScorer | None = None
        if outcome.teacher_logits is not None:
            self.teacher_scorer = BrierSkillScorer(outcome, val_slice)

    def make_early_stopping(self, options: HeadOptions) -> EarlyStopping:
        tolerance = DISTILLATION_TOLERANCE if self.teacher_scorer else 0
        return EarlyStopping(options.epochs, options.patience, tolerance)

    def score_epoch(self, logits: Tensor, curve: list[float]) -> float:
        """Append the BSS of `logits` on the labels to `curve`; return the early-stopping score."""
        predictions = self.outcome.inverse_link(logits)
        curve.append(self.label_scorer(predictions))
        return self.teacher_scorer(predictions) if self.teacher_scorer else curve[-1]
