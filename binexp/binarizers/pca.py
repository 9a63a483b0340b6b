"""Hyperplane methods that are based on principal components: `pca`, `itq` and `ssh`."""

from dataclasses import dataclass

import torch

from binexp.binarizers.base import Inputs, ProjectionBinarizer
from binexp.binarizers.pairs import compute_pair_labels
from binexp.binarizers.planes import Planes, planes_through
from binexp.core.linalg import fit_itq_rotation, fit_pca
from binexp.fields import option

ITQ_SAMPLE_ROW_COUNT = 32_768
# For speed, SSH uses only the leading `max(hashes, MIN_SSH_COMPONENT_COUNT)` components.
MIN_SSH_COMPONENT_COUNT = 128


@dataclass(frozen=True, kw_only=True)
class PCA(ProjectionBinarizer):
    """PCA hashing: the signs of the leading principal components."""

    def fit(self, inputs: Inputs, rng: torch.Generator) -> Planes:
        pca = fit_pca(inputs.train)
        return planes_through(pca.mean, pca.components[:, : self.hashes])


@dataclass(frozen=True, kw_only=True)
class ITQ(ProjectionBinarizer):
    """Iterative quantization: PCA, then the rotation that minimizes sign quantization error.

    Gong and Lazebnik, 2011. For PCA projections V, it minimizes |B - V R|^2 by alternating between
    the signs B = sign(V R) and the orthogonal matrix R, which solves a Procrustes problem.
    """

    steps: int = option(50, "Number of alternating optimization steps.", low=0, high=10_000)

    def fit(self, inputs: Inputs, rng: torch.Generator) -> Planes:
        sample = inputs.train[:ITQ_SAMPLE_ROW_COUNT]
        pca = fit_pca(sample)
        components = pca.components[:, : self.hashes]  # (dimension, hashes)
        projections = pca.project(sample, components)  # (row_count, hashes)
        rotation = fit_itq_rotation(projections, self.steps, rng)  # (hashes, hashes)
        return planes_through(pca.mean, components @ rotation)


@dataclass(frozen=True, kw_only=True)
class SSH(ProjectionBinarizer):
    """Semi-supervised hashing: each hyperplane corrects the pair errors of the previous ones.

    The sequential projection learning of Wang, Kumar and Chang. Each normal w is the leading
    eigenvector of C + weight * X^T S X / n. C is the residual covariance, X holds n labeled rows,
    and S is positive for similar pairs and negative for dissimilar ones. After each bit, w is
    projected out of C, and |S| is increased for the pairs that w misclassifies.
    """

    weight: float = option(0.2, "Weight of the labeled pairs, relative to the variance.", low=0)
    labelled: int = option(1_000, "Number of labeled rows that form the pairs.", low=2, high=10_000)

    @property
    def needs_labels(self) -> bool:
        return True

    def fit(self, inputs: Inputs, rng: torch.Generator) -> Planes:
        pca = fit_pca(inputs.train)
        components = pca.components[:, : max(self.hashes, MIN_SSH_COMPONENT_COUNT)]
        component_count = components.shape[1]
        target = inputs.targets[0]
        labeled_indices = target.weights[: len(inputs.train)].nonzero()[: self.labelled, 0]
        x = pca.project(inputs.train[labeled_indices], components)  # (n, component_count)
        # With row norms of at most 1, each correction of S is also at most 1.
        max_norm = x.norm(dim=1).max().clamp(min=torch.finfo().eps)
        x = x / max_norm
        covariance = (pca.variances[:component_count] / max_norm**2).diag()
        is_similar, pair_weights = compute_pair_labels(target, labeled_indices)
        similarities = (2 * is_similar - 1) * pair_weights  # S, (n, n)

        normals = []
        for _ in range(self.hashes):
            adjusted_covariance = covariance + self.weight * x.T @ similarities @ x / len(x)
            # The matrix is indefinite, so select by signed eigenvalue and not by magnitude.
            normal = torch.linalg.eigh(adjusted_covariance).eigenvectors[:, -1]
            # Deflate only the covariance: the pairs may require a similar hyperplane again.
            projector = torch.eye(component_count) - normal.outer(normal)
            covariance = projector @ covariance @ projector
            projections = x @ normal
            agreements = projections.outer(projections)
            is_misclassified = similarities * agreements < 0
            similarities -= agreements * is_misclassified
            normals.append(normal)
        return planes_through(pca.mean, components @ torch.stack(normals, dim=1))
