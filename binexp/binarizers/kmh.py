"""K-means hashing (He, Wen and Sun, 2013): `kmh` and `kmh-naive`.

Both are k-means quantizers that can be searched by Hamming distance. They reduce the affinity error

    sum over i, j of p_i p_j (|c_i - c_j| - s sqrt(h(i, j)))^2,

where c_i is centroid i, p_i is the fraction of rows that are assigned to it, h(i, j) is the Hamming
distance between the indices i and j, and s is a scale. `binexp.binarizers.pq` defines the shapes.
"""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from binexp.binarizers.base import HAMMING, Inputs, ProjectionBinarizer, check_bit_count
from binexp.binarizers.pca import ITQ
from binexp.binarizers.pq import (
    KMEANS_SAMPLE_ROW_COUNT,
    VQ,
    ProductQuantizer,
    check_subspace_count,
    make_balanced_basis,
    project_to_subspaces,
)
from binexp.core.linalg import fit_itq_rotation, fit_pca
from binexp.fields import option

MAJORIZATION_STEP_COUNT = 5  # For each centroid in each round; no step increases the objective.
MAX_NAIVE_KMH_BIT_COUNT = 3  # 3 bits have 8! index assignments; 4 bits would have 16! = 2e13.


@dataclass(frozen=True, kw_only=True)
class KMH(ProjectionBinarizer):
    """K-means hashing: centroids whose distances follow the Hamming distances of their indices.

    It minimizes quantization error + affinity * affinity error in each subspace of a product
    quantizer with balanced eigenvalues.
    """

    cell_bits: int = option(4, "Number of bits for each subspace.", low=1, high=8)
    affinity: float = option(10.0, "Weight of the affinity error; 0 gives k-means.", low=0)
    start: str = option(
        "itq", "Method that initializes the centroids; the paper uses pca.", choices=("itq", "pca")
    )
    rounds: int = option(50, "Number of assignment and update rounds.", low=0, high=10_000)

    @staticmethod
    def get_default_bit_count(dimension: int) -> int:
        # Round down to a multiple of the default `cell_bits`.
        return max(4, ProjectionBinarizer.get_default_bit_count(dimension) // 4 * 4)

    def check(self, dimension: int) -> None:
        max_subspace_count = dimension // self.cell_bits
        check_subspace_count(self.hashes, self.cell_bits, max_subspace_count)

    def fit(self, inputs: Inputs, rng: torch.Generator) -> ProductQuantizer:
        sample = inputs.train[:KMEANS_SAMPLE_ROW_COUNT]
        cell_bits = self.cell_bits
        subspace_count = self.hashes // cell_bits
        centroid_count = 1 << cell_bits
        pca = fit_pca(sample)
        basis = make_balanced_basis(pca, subspace_count)
        if self.start == "itq":
            leading_axes = basis[:, :, :cell_bits].flatten(1)  # (dimension, hashes)
            rotation = fit_itq_rotation(pca.project(sample, leading_axes), ITQ.steps, rng)
            basis[:, :, :cell_bits] = (leading_axes @ rotation).unflatten(1, (-1, cell_bits))
        subvectors = project_to_subspaces(sample, pca.mean, basis)

        # Initialize the centroids to the vertices of a hypercube on each subspace's leading axes.
        # The index of the nearest vertex then consists of the signs along those axes.
        half_side = subvectors.vectors[:, :, :cell_bits].abs().mean(dim=(0, 2))[:, None, None]
        centroids = torch.zeros(subspace_count, centroid_count, basis.shape[2])
        centroids[:, :, :cell_bits] = half_side * make_hypercube_vertices(cell_bits)
        target_distances = 2 * half_side * compute_sqrt_hamming_distances(cell_bits)

        for _ in range(self.rounds):
            centroid_ids = subvectors.assign_centroids(centroids)
            sums, counts = subvectors.sum_by_centroid(centroid_ids, centroid_count)
            self._update_centroids(centroids, sums / counts, counts / len(sample), target_distances)
        return ProductQuantizer(pca.mean, basis, centroids, search_distance=HAMMING)

    def _update_centroids(
        self,
        centroids: Tensor,
        cluster_means: Tensor,
        cluster_fractions: Tensor,
        target_distances: Tensor,
    ) -> None:
        """Update `centroids` in place, one index at a time, by majorization-minimization.

        A step sets centroid j to a weighted mean of its cluster mean and, for each other centroid
        i, the point at `target_distances[:, j, i]` from centroid i in the direction of centroid j.
        The centroid of an empty cluster does not change.

        `cluster_means` has the shape of `centroids`, and `cluster_fractions` has shape
        (subspace_count, centroid_count, 1).
        """
        for j in range(centroids.shape[1]):
            weights = 2 * self.affinity * cluster_fractions
            weights[:, j] = 0
            total_weight = 1 + weights.sum(dim=1)
            constant_term = cluster_means[:, j] + (weights * centroids).sum(dim=1)
            weighted_distances = weights * target_distances[:, j, :, None]
            centroid = centroids[:, j]
            for _ in range(MAJORIZATION_STEP_COUNT):
                directions = normalize(centroid[:, None] - centroids, dim=2, eps=1e-30)
                direction_term = (weighted_distances * directions).sum(dim=1)
                centroid = (constant_term + direction_term) / total_weight
            centroids[:, j] = centroid.where(cluster_fractions[:, j] > 0, centroids[:, j])


@dataclass(frozen=True, kw_only=True)
class NaiveKMH(VQ):
    """K-means, then the centroid indices whose Hamming distances best fit the centroid distances.

    This is the paper's naive two-step method, which evaluates every permutation of the indices.
    """

    @staticmethod
    def get_default_bit_count(dimension: int) -> int:
        return MAX_NAIVE_KMH_BIT_COUNT

    def check(self, dimension: int) -> None:
        check_bit_count(self.hashes, maximum=MAX_NAIVE_KMH_BIT_COUNT)

    def fit(self, inputs: Inputs, rng: torch.Generator) -> ProductQuantizer:
        quantizer = super().fit(inputs, rng)
        centroid_count = 1 << self.hashes
        codes = quantizer.encode(inputs.train[:KMEANS_SAMPLE_ROW_COUNT])
        centroid_ids = torch.from_numpy(codes.get_centroid_ids()[:, 0].astype("int64"))
        cluster_sizes = centroid_ids.bincount(minlength=centroid_count).double()
        pair_weights = cluster_sizes.outer(cluster_sizes)
        centroids = quantizer.centroids[0].double()
        distances = torch.cdist(centroids, centroids)

        permutations = torch.tensor(list(itertools.permutations(range(centroid_count))))
        sqrt_hamming = compute_sqrt_hamming_distances(self.hashes).double()
        # (permutation_count, centroid_count, centroid_count)
        permuted = sqrt_hamming[permutations[:, :, None], permutations[:, None]]
        # At its optimal scale s, a permutation's affinity error is a constant minus this score.
        scores = (pair_weights * distances * permuted).sum(dim=(1, 2)).square()
        scores /= (pair_weights * permuted.square()).sum(dim=(1, 2))
        order = permutations[scores.argmax()].argsort()
        return replace(quantizer, centroids=quantizer.centroids[:, order], search_distance=HAMMING)


def make_hypercube_vertices(bit_count: int) -> Tensor:
    """Return a (2^bit_count, bit_count) tensor whose row i holds the bits of i as -1 and 1."""
    bits = (torch.arange(1 << bit_count)[:, None] >> torch.arange(bit_count)) & 1
    return 2.0 * bits - 1


def compute_sqrt_hamming_distances(bit_count: int) -> Tensor:
    """Return sqrt(h(i, j)) for all `bit_count`-bit indices i and j, as a square matrix."""
    vertices = make_hypercube_vertices(bit_count)
    return ((bit_count - vertices @ vertices.T) / 2).sqrt()
