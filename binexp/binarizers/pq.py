"""k-means quantizers: `vq`, `pq` and `opq`.

A product quantizer projects the centered vector onto orthogonal subspaces, and stores the index of
the nearest centroid in each, in `cell_bits` bits. These shapes recur:

- basis: (dimension, subspace_count, subspace_dimension)
- centroids: (subspace_count, centroid_count, subspace_dimension), with 2^cell_bits centroids
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from binexp.binarizers.base import (
    FLOAT_QUERY,
    HAMMING,
    Binarizer,
    FittedBinarizer,
    Inputs,
    check_bit_count,
)
from binexp.codes.kmeans import SubspaceVectors
from binexp.codes.packed import Codes
from binexp.core.linalg import PCAModel, fit_pca, map_chunks, solve_procrustes
from binexp.fields import option
from binexp.options import CodeOptions
from binexp.utils.arithmetic import ceil_div

KMEANS_SAMPLE_ROW_COUNT = 65_536
MAX_TOTAL_CENTROID_COUNT = 65_536  # Over all subspaces; a head has a weight for each centroid.

# The first 80% of PQ's k-means steps only position the centroids approximately, for which a smaller
# sample suffices. Its size is the larger of these two bounds.
MIN_COARSE_ROW_COUNT = 16_384
MIN_COARSE_ROWS_PER_CENTROID = 64

MAX_VQ_BIT_COUNT = 12

OPQ_SAMPLE_ROW_COUNT = 32_768
OPQ_KMEANS_STEPS_PER_ROUND = 2


@dataclass(frozen=True, eq=False)
class ProductQuantizer(FittedBinarizer):
    """A model whose code is the index of the nearest centroid in each subspace."""

    mean: Tensor  # (dimension,)
    basis: Tensor  # (dimension, subspace_count, subspace_dimension)
    centroids: Tensor  # (subspace_count, centroid_count, subspace_dimension)
    search_distance: str = FLOAT_QUERY

    @property
    def distance(self) -> str:
        return self.search_distance

    def encode(self, x: Tensor) -> Codes:
        def assign_centroids(chunk: Tensor) -> Tensor:
            return project_to_subspaces(chunk, self.mean, self.basis).assign_centroids(
                self.centroids
            )

        centroid_ids = map_chunks(assign_centroids, x)
        cell_bits = self.centroids.shape[1].bit_length() - 1
        return Codes.from_centroid_ids(centroid_ids.numpy(), cell_bits)

    def compute_scores(self, x: Tensor) -> Tensor:
        z = torch.tensordot(x - self.mean, self.basis, dims=1)
        # For each centroid c, 2 <z, c> - |c|^2 = |z|^2 - |z - c|^2.
        inner_products = torch.einsum("nps,pks->npk", z, self.centroids)
        scores = 2 * inner_products - self.centroids.square().sum(2)
        if self.centroids.shape[1] == 2:
            # A one-bit index is read as a single indicator, not as two one-hot indicators.
            return scores.diff()[:, :, 0]
        return scores.flatten(1)

    def to_faiss(self, database: Codes) -> Any:
        import faiss  # optional dependency

        if self.distance == HAMMING:
            return super().to_faiss(database)
        dimension, subspace_count, _ = self.basis.shape
        basis = self.basis.flatten(1)
        projection = faiss.LinearTransform(dimension, basis.shape[1], True)
        faiss.copy_array_to_vector(basis.T.flatten().numpy(), projection.A)
        faiss.copy_array_to_vector((-self.mean @ basis).numpy(), projection.b)
        projection.is_trained = True
        index = faiss.IndexPQ(basis.shape[1], subspace_count, database.cell_bits)
        faiss.copy_array_to_vector(self.centroids.flatten().numpy(), index.pq.centroids)
        index.is_trained = True
        index.add_sa_codes(database.packed)
        return faiss.IndexPreTransform(projection, index)


@dataclass(frozen=True, kw_only=True)
class PQ(Binarizer):
    """Product quantization: k-means in each subspace of consecutive coordinates.

    Jegou, Douze and Schmid, 2011. There are `hashes / cell_bits` subspaces.
    """

    cell_bits: int = option(8, "Number of bits for each subspace.", low=1, high=12)
    steps: int = option(25, "Number of k-means steps.", low=1, high=10_000)

    @staticmethod
    def get_default_bit_count(dimension: int) -> int:
        return min(CodeOptions.hashes, 8 * dimension)

    def check(self, dimension: int) -> None:
        check_subspace_count(self.hashes, self.cell_bits, max_subspace_count=dimension)

    def fit(self, inputs: Inputs, rng: torch.Generator) -> ProductQuantizer:
        sample = inputs.train[:KMEANS_SAMPLE_ROW_COUNT]
        mean = sample.mean(dim=0)
        basis = make_contiguous_basis(sample.shape[1], self.hashes // self.cell_bits)
        subvectors = project_to_subspaces(sample, mean, basis)

        centroid_count = 1 << self.cell_bits
        coarse_row_count = max(MIN_COARSE_ROW_COUNT, MIN_COARSE_ROWS_PER_CENTROID * centroid_count)
        coarse_subvectors = SubspaceVectors(subvectors.vectors[:coarse_row_count])
        fine_step_count = ceil_div(self.steps, 5)
        centroids = sample_centroids(coarse_subvectors, centroid_count, rng)
        centroids = run_kmeans(coarse_subvectors, centroids, self.steps - fine_step_count, rng)
        centroids = run_kmeans(subvectors, centroids, fine_step_count, rng)
        return ProductQuantizer(mean, basis, centroids)


@dataclass(frozen=True, kw_only=True)
class VQ(Binarizer):
    """Vector quantization: the index of the nearest of 2^hashes k-means centroids."""

    steps: int = option(25, "Number of k-means steps.", low=1, high=10_000)

    @staticmethod
    def get_default_bit_count(dimension: int) -> int:
        return 8

    def check(self, dimension: int) -> None:
        check_bit_count(self.hashes, maximum=MAX_VQ_BIT_COUNT)

    def fit(self, inputs: Inputs, rng: torch.Generator) -> ProductQuantizer:
        return PQ(hashes=self.hashes, cell_bits=self.hashes, steps=self.steps).fit(inputs, rng)


class _Initialization(NamedTuple):
    """A starting point of OPQ's optimization, and the norm of its quantization error."""

    basis: Tensor
    centroids: Tensor
    error: float


@dataclass(frozen=True, kw_only=True)
class OPQ(PQ):
    """Optimized product quantization: PQ after a rotation that minimizes quantization error.

    The non-parametric solution of Ge, He, Ke and Sun, 2013. It minimizes |X R - Y|^2, where Y holds
    the assigned centroids, by alternating between a Procrustes solution for R and k-means for Y.
    """

    rounds: int = option(20, "Number of rotation and k-means updates.", low=0, high=10_000)

    def fit(self, inputs: Inputs, rng: torch.Generator) -> ProductQuantizer:
        sample = inputs.train[:OPQ_SAMPLE_ROW_COUNT]
        subspace_count = self.hashes // self.cell_bits
        pca = fit_pca(sample)

        def initialize_centroids(basis: Tensor) -> _Initialization:
            subvectors = project_to_subspaces(sample, pca.mean, basis)
            centroids = sample_centroids(subvectors, 1 << self.cell_bits, rng)
            centroids = run_kmeans(subvectors, centroids, self.steps, rng)
            residuals = subvectors.vectors - _quantize_subvectors(subvectors, centroids)
            return _Initialization(basis, centroids, error=float(residuals.norm()))

        # The alternation finds only a local optimum, so it starts from the better of two bases.
        candidates = [
            initialize_centroids(make_contiguous_basis(sample.shape[1], subspace_count)),
            initialize_centroids(make_balanced_basis(pca, subspace_count)),
        ]
        basis, centroids, _ = min(candidates, key=lambda candidate: candidate.error)

        subvectors = project_to_subspaces(sample, pca.mean, basis)
        centered = sample - pca.mean
        for _ in range(self.rounds):
            quantized = _quantize_subvectors(subvectors, centroids).flatten(1)
            basis = solve_procrustes(centered.T @ quantized).reshape(basis.shape)
            subvectors = project_to_subspaces(sample, pca.mean, basis)
            centroids = run_kmeans(subvectors, centroids, OPQ_KMEANS_STEPS_PER_ROUND, rng)
        return ProductQuantizer(pca.mean, basis, centroids)


def check_subspace_count(bit_count: int, cell_bits: int, max_subspace_count: int) -> None:
    """Raise `UnsupportedBitCountError` unless `bit_count / cell_bits` is a valid subspace count.

    It must be an integer that respects `max_subspace_count` and `MAX_TOTAL_CENTROID_COUNT`.
    """
    max_bit_count = cell_bits * min(max_subspace_count, MAX_TOTAL_CENTROID_COUNT >> cell_bits)
    check_bit_count(bit_count, maximum=max_bit_count, multiple_of=cell_bits)


def make_contiguous_basis(dimension: int, subspace_count: int) -> Tensor:
    """Return the basis in which each subspace is a range of consecutive coordinates."""
    ranges = torch.arange(dimension).tensor_split(subspace_count)
    return _assemble_basis(torch.eye(dimension), [indices.tolist() for indices in ranges])


def make_balanced_basis(pca: PCAModel, subspace_count: int) -> Tensor:
    """Return a basis of principal components whose subspaces have similar products of variances.

    This is the eigenvalue allocation of Ge et al., 2013: in order of decreasing variance, each
    component joins the subspace with the smallest product among those that are not yet full.
    """
    log_variances = (pca.variances.double() + 1e-20).log()
    # Make the logarithms positive. Otherwise one subspace would get all the leading components.
    log_variances += 1 - log_variances.min()
    capacities = [len(chunk) for chunk in log_variances.tensor_split(subspace_count)]
    indices_by_subspace: list[list[int]] = [[] for _ in range(subspace_count)]
    log_products = [0.0] * subspace_count
    for component_index, log_variance in enumerate(log_variances.tolist()):
        available_subspaces = [
            i for i in range(subspace_count) if len(indices_by_subspace[i]) < capacities[i]
        ]
        subspace = min(available_subspaces, key=log_products.__getitem__)
        indices_by_subspace[subspace].append(component_index)
        log_products[subspace] += log_variance
    return _assemble_basis(pca.components, indices_by_subspace)


def _assemble_basis(axes: Tensor, indices_by_subspace: list[list[int]]) -> Tensor:
    """Group the columns of `axes` by subspace, and pad the smaller subspaces with zero columns."""
    subspace_dimension = max(map(len, indices_by_subspace))
    basis = torch.zeros(len(axes), len(indices_by_subspace), subspace_dimension)
    for subspace, indices in enumerate(indices_by_subspace):
        basis[:, subspace, : len(indices)] = axes[:, indices]
    return basis


def project_to_subspaces(x: Tensor, mean: Tensor, basis: Tensor) -> SubspaceVectors:
    """Return `x - mean` in `basis`, with shape (row_count, subspace_count, subspace_dimension)."""
    return SubspaceVectors(torch.tensordot(x - mean, basis, dims=1))


def sample_centroids(
    subvectors: SubspaceVectors, centroid_count: int, rng: torch.Generator
) -> Tensor:
    """Return random rows as centroids. Rows repeat only if there are too few of them."""
    row_count = len(subvectors.vectors)
    permutation = torch.randperm(max(row_count, centroid_count), generator=rng)
    row_indices = permutation[:centroid_count] % row_count
    return subvectors.vectors[row_indices].transpose(0, 1).contiguous()


def run_kmeans(
    subvectors: SubspaceVectors, centroids: Tensor, step_count: int, rng: torch.Generator
) -> Tensor:
    """Return `centroids` after `step_count` steps of Lloyd's algorithm in every subspace.

    The centroid of an empty cluster is reinitialized to a random row.
    """
    centroid_count = centroids.shape[1]
    for _ in range(step_count):
        centroid_ids = subvectors.assign_centroids(centroids)
        sums, counts = subvectors.sum_by_centroid(centroid_ids, centroid_count)
        centroids = sums / counts
        if not counts.all():
            replacements = sample_centroids(subvectors, centroid_count, rng)
            centroids = centroids.where(counts > 0, replacements)
    return centroids


def _quantize_subvectors(subvectors: SubspaceVectors, centroids: Tensor) -> Tensor:
    """Return the nearest centroid of each subvector, in the shape of `subvectors.vectors`."""
    return centroids[torch.arange(len(centroids)), subvectors.assign_centroids(centroids)]
