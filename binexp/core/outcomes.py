"""Outcomes, the variables that heads predict. Each kind defines a link, a loss and a curvature.

Logits and predictions have the outcome's `output_count` as their last dimension.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from binexp.core.serialization import Artifact

RowSelector = slice | Tensor  # A tensor holds row indices or a mask.

MIN_PROBABILITY = 1e-6  # Keeps the logit of a class with no training row finite.
MIN_LEARNABLE_ROW_COUNT = 5  # A head cannot learn a range of values that fewer rows reach.


@dataclass(frozen=True, eq=False, kw_only=True)
class Outcome(Artifact, ABC):
    """The labels of one target or probe, with the link and the loss of a generalized linear model.

    A subclass sets `kind`, and implements `inverse_link`, `link` and `compute_losses`.

    Parameters
    ----------
    name : str
        The name of the label column.
    role : {"target", "probe"}
        A target may train the encoder and the binarizer; a probe trains only its heads.
    values : Tensor of shape (row_count,)
        The class index of each row, or its standardized value for a numeric outcome.
    weights : Tensor of shape (row_count,)
        The sample weights: 0 for an unlabeled row, with a mean of 1 over the training rows.
    classes : list of str
        The class names by index: (negative, positive) if binary, and empty if numeric.
    teacher_logits : Tensor of shape (teacher_row_count, output_count), optional
        Soft targets that replace the labels of the first `teacher_row_count` rows.

    Attributes
    ----------
    kind : {"binary", "multiclass", "numeric"}
        The outcome type, a class attribute.
    """

    kind: ClassVar[str]

    name: str
    role: str
    values: Tensor
    weights: Tensor
    classes: list[str]
    teacher_logits: Tensor | None = None

    @property
    def output_count(self) -> int:
        """The number of logits per row."""
        return 1

    def get_y_true(self, row_selector: RowSelector) -> Tensor:
        """Return the training targets, on the scale of the predictions.

        Parameters
        ----------
        row_selector : slice or Tensor
            The rows to return.

        Returns
        -------
        Tensor of shape (selected_count, output_count)
            The soft target of a row that has `teacher_logits`, and otherwise its label, which is
            one-hot for a multiclass outcome.
        """
        if self.teacher_logits is None:
            return self._encode_labels(row_selector)
        return self._soft_y_true[row_selector]

    @cached_property
    def _soft_y_true(self) -> Tensor:
        """The teacher's predictions for the first rows, followed by the labels of the rest."""
        assert self.teacher_logits is not None
        held_out_labels = self._encode_labels(slice(len(self.teacher_logits), None))
        return torch.cat([self.inverse_link(self.teacher_logits), held_out_labels])

    def _encode_labels(self, row_selector: RowSelector) -> Tensor:
        return self.values[row_selector, None]

    def with_soft_targets(self, logits: Tensor) -> Self:
        """Return a copy whose first rows have soft targets instead of labels.

        Parameters
        ----------
        logits : Tensor of shape (teacher_row_count, output_count)
            The teacher's logits for the first `teacher_row_count` rows.

        Returns
        -------
        Outcome
            A copy with `teacher_logits` set.
        """
        return replace(self, teacher_logits=logits)

    def select_rows(self, row_selector: RowSelector) -> Self:
        """Return a copy that has a subset of the rows.

        Parameters
        ----------
        row_selector : slice or Tensor
            The rows to keep.

        Returns
        -------
        Outcome
            A copy with those `values` and `weights`. `teacher_logits` is not indexed.
        """
        return replace(self, values=self.values[row_selector], weights=self.weights[row_selector])

    def compute_mean(self, row_selector: RowSelector) -> Tensor:
        """Return the weighted mean of the targets, which is the optimal constant prediction.

        Parameters
        ----------
        row_selector : slice or Tensor
            The rows to average.

        Returns
        -------
        Tensor of shape (output_count,), float64
        """
        weights = self.weights[row_selector].double()
        return weights @ self.get_y_true(row_selector).double() / weights.sum()

    def has_distinct_labels(self, row_selector: RowSelector) -> bool:
        """Return whether the rows have two different labels, which a skill score requires.

        Parameters
        ----------
        row_selector : slice or Tensor
            The rows to test. Those with a weight of 0 are ignored.

        Returns
        -------
        bool
        """
        labels = self.values[row_selector][self.weights[row_selector] > 0]
        return bool((labels != labels[:1]).any())

    def compute_mean_loss(self, logits: Tensor, row_selector: RowSelector) -> Tensor:
        """Return the mean over the rows of each row's weight times its loss.

        Parameters
        ----------
        logits : Tensor of shape (selected_count, output_count)
            The logits of the selected rows.
        row_selector : slice or Tensor
            The rows that `logits` belong to.

        Returns
        -------
        Tensor of shape ()
        """
        losses = self.compute_losses(logits, self.get_y_true(row_selector))
        return (self.weights[row_selector] * losses).mean()

    @abstractmethod
    def inverse_link(self, logits: Tensor) -> Tensor:
        """Map logits to predictions.

        Parameters
        ----------
        logits : Tensor of shape (..., output_count)

        Returns
        -------
        Tensor of shape (..., output_count)
            Probabilities, or standardized values for a numeric outcome.
        """

    @abstractmethod
    def link(self, predictions: Tensor) -> Tensor:
        """Map predictions to logits: the inverse of `inverse_link`.

        Parameters
        ----------
        predictions : Tensor of shape (..., output_count)
            Probabilities, or standardized values for a numeric outcome.

        Returns
        -------
        Tensor of shape (..., output_count)
            The logits, which are finite even for a probability of 0 or 1.
        """

    @abstractmethod
    def compute_losses(self, logits: Tensor, y_true: Tensor) -> Tensor:
        """Return the unweighted loss of each row.

        Parameters
        ----------
        logits : Tensor of shape (row_count, output_count)
        y_true : Tensor of shape (row_count, output_count)
            The targets, as `get_y_true` returns them.

        Returns
        -------
        Tensor of shape (row_count,)
            Its gradient with respect to `logits` must be `inverse_link(logits) - y_true`.
        """

    def compute_curvature(self, predictions: Tensor) -> Tensor:
        """Return the diagonal of the Hessian of the loss with respect to the logits.

        Parameters
        ----------
        predictions : Tensor of shape (..., output_count)
            The result of `inverse_link` at those logits.

        Returns
        -------
        Tensor of shape (..., output_count)
        """
        return predictions * (1 - predictions)


class BinaryOutcome(Outcome):
    """An outcome with two classes: one logit, the sigmoid, and binary cross-entropy."""

    kind = "binary"

    def inverse_link(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def link(self, predictions: Tensor) -> Tensor:
        return predictions.logit(eps=MIN_PROBABILITY)

    def compute_losses(self, logits: Tensor, y_true: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, y_true, reduction="none")[:, 0]


class MulticlassOutcome(Outcome):
    """An outcome with one logit per class, the softmax, and cross-entropy."""

    kind = "multiclass"

    @property
    def output_count(self) -> int:
        return len(self.classes)

    def _encode_labels(self, row_selector: RowSelector) -> Tensor:
        return (self.values[row_selector, None] == torch.arange(self.output_count)).float()

    def inverse_link(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)

    def link(self, predictions: Tensor) -> Tensor:
        return predictions.clamp(min=MIN_PROBABILITY).log()

    def compute_losses(self, logits: Tensor, y_true: Tensor) -> Tensor:
        return functional.cross_entropy(logits, y_true, reduction="none")


@dataclass(frozen=True, eq=False, kw_only=True)
class NumericOutcome(Outcome):
    """A real-valued outcome, with the identity link and half the squared error.

    `values` are standardized on the training rows, so that penalties and learning rates do not
    depend on the unit. The original value is `center + scale * value`.
    """

    kind = "numeric"

    center: float
    scale: float

    def with_soft_targets(self, logits: Tensor) -> Self:
        """Return a copy with `logits` as soft targets, clipped to `[2 low - high, 2 high - low]`.

        `low` and `high` are the k-th smallest and largest logits (k <= `MIN_LEARNABLE_ROW_COUNT`),
        so outliers cannot dominate the squared loss.
        """
        k = min(MIN_LEARNABLE_ROW_COUNT, 1 + len(logits) // 10)
        low = logits[:, 0].topk(k, largest=False).values[-1]
        high = logits[:, 0].topk(k, largest=True).values[-1]
        return replace(self, teacher_logits=logits.clamp(2 * low - high, 2 * high - low))

    def inverse_link(self, logits: Tensor) -> Tensor:
        return logits

    def link(self, predictions: Tensor) -> Tensor:
        return predictions

    def compute_losses(self, logits: Tensor, y_true: Tensor) -> Tensor:
        return (logits - y_true)[:, 0].square() / 2

    def compute_curvature(self, predictions: Tensor) -> Tensor:
        return torch.ones_like(predictions)
