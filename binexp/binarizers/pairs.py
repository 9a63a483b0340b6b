"""Pairwise labels and distances, for the methods that learn from pairs of rows."""

import torch
from torch import Tensor

from binexp.core.outcomes import Outcome

# The quartiles of a standard normal, which divide a standardized numeric target into four bins.
QUARTILE_BOUNDARIES = [-0.674, 0, 0.674]


def compute_pair_labels(target: Outcome, row_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return `(is_similar, pair_weights)` for all pairs of the rows at `row_indices`.

    Both are float tensors of shape (row_count, row_count). `is_similar` is 1 if two rows have the
    same class, or the same quartile bin of a numeric target, and otherwise 0. `pair_weights` holds
    the products of the row weights, scaled to a mean of 1.
    """
    labels = target.values[row_indices]
    if not target.classes:
        labels = torch.bucketize(labels, torch.tensor(QUARTILE_BOUNDARIES))
    row_weights = target.weights[row_indices]
    row_weights = row_weights / row_weights.mean().clamp(min=torch.finfo().tiny)
    return (labels[:, None] == labels).float(), row_weights.outer(row_weights)


def compute_squared_distances(x: Tensor) -> Tensor:
    """Return the squared Euclidean distances between all rows of `x`, as a square matrix."""
    squared_norms = x.square().sum(dim=1)
    return torch.addmm(squared_norms[:, None] + squared_norms, x, x.T, alpha=-2)
