"""Linear algebra for several stages: PCA, ridge regression and orthogonal rotations."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from binexp.core.memory import concatenate_tensors

CHUNK_ROW_COUNT = 16_384
MIN_VARIANCE = 1e-30  # Prevents division by zero in whitening.
RIDGE_PENALTY = 1e-5


def map_chunks(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `function` to each chunk of `CHUNK_ROW_COUNT` rows, and concatenate the results.

    This bounds the size of the temporaries. `function` must preserve the row count.
    """
    chunks = map(function, x.split(CHUNK_ROW_COUNT))
    return concatenate_tensors(chunks, len(x)) if x.is_cpu else torch.cat(list(chunks))


@dataclass(frozen=True)
class PCAModel:
    """The mean of a set of vectors, and the eigendecomposition of their covariance."""

    mean: Tensor  # (dimension,)
    variances: Tensor  # (dimension,), in descending order
    components: Tensor  # (dimension, dimension), one component per column

    def project(self, x: Tensor, axes: Tensor) -> Tensor:
        """Return `(x - mean) @ axes`, for `axes` of shape (dimension, axis_count)."""
        return map_chunks(lambda chunk: (chunk - self.mean) @ axes, x)

    def compute_whitening(self, regularization: float) -> Tensor:
        """Return the components, scaled so that the projections have a mean variance of 1.

        Variances far above `regularization` times the largest variance become equal. Those far
        below keep their ratios.
        """
        variances = self.variances.double().clamp(min=MIN_VARIANCE)
        output_variances = variances / (variances + regularization * variances[0])
        scales = (output_variances / output_variances.mean() / variances).sqrt()
        return self.components * scales.float()


def fit_pca(x: Tensor) -> PCAModel:
    """Fit all principal components of `x`, of shape (row_count, dimension)."""
    mean = x.mean(dim=0)
    scatter = torch.zeros(x.shape[1], x.shape[1], dtype=torch.float64)
    for chunk in x.split(CHUNK_ROW_COUNT):
        centered = chunk - mean
        scatter += centered.T @ centered
    eigenvalues, eigenvectors = torch.linalg.eigh(scatter / len(x))
    return PCAModel(
        mean=mean,
        variances=eigenvalues.flip(0).clamp(min=0).float(),
        components=eigenvectors.flip(1).float(),
    )


def solve_ridge(x: Tensor, y: Tensor) -> Tensor:
    """Return the weights of the ridge regression of `y` on `x`, without an intercept.

    The fixed `RIDGE_PENALTY` assumes that the columns of `x` have a variance of about 1 or less.
    """
    gram = (x.T @ x / len(x)).double() + RIDGE_PENALTY * torch.eye(x.shape[1])
    return torch.linalg.solve(gram, (x.T @ y / len(x)).double()).float()


def sample_rotation(dimension: int, rng: torch.Generator) -> Tensor:
    """Draw an orthogonal matrix of shape (dimension, dimension) from the uniform distribution."""
    q, r = torch.linalg.qr(torch.randn(dimension, dimension, generator=rng))
    return q * r.diagonal().sign()  # Without this sign correction, `q` is not uniform.


def solve_procrustes(matrix: Tensor) -> Tensor:
    """Return the orthogonal R that maximizes `trace(R.T @ matrix)`."""
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    return u @ vh


def fit_itq_rotation(z: Tensor, step_count: int, rng: torch.Generator) -> Tensor:
    """Return a rotation R that reduces `|sign(z @ R) - z @ R|`, by alternating minimization."""
    rotation = sample_rotation(z.shape[1], rng)
    signs = torch.empty_like(z)
    for _ in range(step_count):
        torch.mm(z, rotation, out=signs).sign_()
        rotation = solve_procrustes(z.T @ signs)
    return rotation
