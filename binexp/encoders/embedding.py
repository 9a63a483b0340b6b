"""The dense embedding that a binarizer encodes: an encoder's output, or the user's vectors."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from binexp.core.outliers import Imputer, fit_imputer
from binexp.core.serialization import Artifact
from binexp.data.dataset import Dataset
from binexp.data.preprocessing import Preprocessor
from binexp.metrics.diagnostics import MetricSet


@dataclass(frozen=True, eq=False)
class FittedEncoder(Artifact):
    """A trained encoder and its training history."""

    preprocessor: Preprocessor
    weights: dict[str, Tensor]  # The `state_dict` of an `EncoderNetwork`.
    curve: list[float]  # The validation BSS of each epoch, averaged over the targets.
    best_epoch: int
    metrics: dict[str, int | None]  # Parameter counts and pretraining epochs; the keys are stored.


@dataclass(frozen=True, eq=False)
class Embedding(Artifact):
    """The dense vectors of all rows of a dataset, and the encoder or imputer that produced them."""

    vectors: Tensor  # (row_count, dimension), with any outliers imputed or compressed
    logits: dict[str, Tensor] = field(default_factory=dict)  # The encoder's output, by target.
    encoder: FittedEncoder | None = None
    has_linear_logits: bool = False  # Whether `logits` are an affine function of `vectors`.
    # Only the user's vectors can have outliers, because an encoder's inputs are bounded.
    imputer: Imputer | None = None
    outlier_indices: Tensor = field(
        default_factory=lambda: torch.zeros(0, dtype=torch.int64, device="cpu")
    )
    outliers: Tensor | None = None  # The original vectors of the outlier rows.
    imputed_indices: Tensor | None = None  # The outlier rows that were imputed, not compressed.

    def restore_outliers(self) -> Tensor:
        """Return `vectors` with the original values in the outlier rows."""
        if self.outliers is None:
            return self.vectors
        return self.vectors.index_copy(0, self.outlier_indices, self.outliers)

    def select_inliers(self, row_slice: slice) -> tuple[Tensor, Tensor]:
        """Return the indices and vectors of `row_slice`, with an inlier replacing each imputed row.

        The other rows keep their positions, so a method samples the same rows as on clean data.
        """
        indices = torch.arange(row_slice.start, row_slice.stop, device="cpu")
        if self.imputed_indices is None:
            return indices, self.vectors[row_slice]
        is_imputed = torch.isin(indices, self.imputed_indices)
        inlier_indices = indices[~is_imputed]
        imputed_count = int(is_imputed.sum())
        if not (imputed_count and len(inlier_indices)):
            return indices, self.vectors[row_slice]
        positions = torch.arange(imputed_count, device="cpu") % len(inlier_indices)
        indices[is_imputed] = inlier_indices[positions]
        return indices, self.vectors[indices]


def make_user_embedding(dataset: Dataset) -> Embedding:
    """Return the user's vectors with their outliers imputed, as the input of every later stage."""
    vectors = dataset.vectors
    assert vectors is not None
    imputer, outlier_indices = fit_imputer(
        vectors, dataset.get_slice("train"), dataset.get_slice("val")
    )
    if not len(outlier_indices):
        return Embedding(vectors, imputer=imputer)
    outliers = vectors[outlier_indices]
    replacements = imputer.impute(outliers)
    is_imputed = (replacements != imputer.compress(outliers)).any(dim=1)
    return Embedding(
        vectors.index_copy(0, outlier_indices, replacements),
        imputer=imputer,
        outlier_indices=outlier_indices,
        outliers=outliers,
        imputed_indices=outlier_indices[is_imputed],
    )


def get_encoder_metrics(embedding: Embedding) -> MetricSet:
    """Return the metrics of the encoder that produced `embedding`, for the run's record."""
    assert embedding.encoder is not None
    return MetricSet(embedding.encoder.metrics)
