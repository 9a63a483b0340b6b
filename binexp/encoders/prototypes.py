"""The hyperspherical prototype objective, which trains embeddings on the unit sphere.

Each numeric target has one axis, and the categorical targets divide the remaining axes. Each class
has a fixed unit vector, its prototype. The prototypes are maximally separated and, if the user
supplies class vectors, those of similar classes are close. Platt scaling, fitted on the validation
rows, converts cosines to logits.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, normalize, pad

from binexp.core.linalg import fit_pca, sample_rotation
from binexp.core.outcomes import Outcome
from binexp.encoders.base import ObjectiveFactory
from binexp.exceptions import InfeasibleConfigError
from binexp.fields import option
from binexp.nn.calibration import PlattScaling
from binexp.nn.layers import Objective

# The gradient descent of `optimize_prototypes`.
DESCENT_STEP_COUNT = 1_000
DESCENT_MOMENTUM = 0.9
LEARNING_RATE_PER_CLASS = 0.002  # Scaled by the class count, because the losses are class means.
SMOOTH_LOSS_STEP_FRACTION = 0.8
INITIAL_INVERSE_TEMPERATURE = 3
INVERSE_TEMPERATURE_INCREASE = 30  # Over all steps.
TRIPLETS_PER_STEP = 4_096

MAX_BINARY_COSINE = 1 - 1e-4  # Keeps the logits of a binary target finite.


def make_prototypes(
    class_count: int, dimension: int, rng: torch.Generator, class_vectors: Tensor | None = None
) -> Tensor:
    """Return well-separated unit vectors, of shape (class_count, dimension).

    `class_vectors` holds the user's vector for each class. Without it, the optimum is a regular
    simplex if `dimension` allows one, and a regular polygon if `dimension` is 2.
    """
    if class_vectors is None and dimension >= class_count - 1:
        return _make_simplex(class_count) @ sample_rotation(dimension, rng)[: class_count - 1]
    if class_vectors is None and dimension == 2:
        angles = torch.arange(class_count) * 2 * math.pi / class_count
        return torch.stack([angles.cos(), angles.sin()], dim=1)
    return optimize_prototypes(class_count, dimension, rng, class_vectors)


def _make_simplex(class_count: int) -> Tensor:
    """Return the vertices of a regular simplex, of shape (class_count, class_count - 1).

    Every pair has the cosine `-1 / (class_count - 1)`, which minimizes the largest cosine.
    """
    vertices = torch.eye(class_count, dtype=torch.float64) - 1 / class_count
    return normalize(vertices @ torch.linalg.qr(vertices[:, :-1]).Q).float()


def _compute_separation_loss(prototypes: Tensor) -> Tensor:
    """Return the mean cosine between each prototype and its nearest neighbor."""
    cosines = prototypes.detach() @ prototypes.detach().T
    nearest_indices = cosines.fill_diagonal_(-2).max(dim=1).indices
    return (prototypes * prototypes[nearest_indices]).sum(dim=1).mean()


def _compute_smooth_separation_loss(prototypes: Tensor, inverse_temperature: float) -> Tensor:
    """Return a smooth maximum (log-sum-exp) of the cosines of all pairs of prototypes."""
    cosines = prototypes @ prototypes.T - 2 * torch.eye(len(prototypes))
    exponents = (inverse_temperature * cosines).clamp(min=-40)
    return exponents.flatten().logsumexp(dim=0) / inverse_temperature


def _compute_ranking_loss(prototypes: Tensor, class_cosines: Tensor, triplets: Tensor) -> Tensor:
    """Return the cross-entropy of predicting whether class j or k is closer to class i.

    `triplets` has the rows i, j and k. The labels come from `class_cosines`, and the logits from
    the cosines of `prototypes`.
    """
    i, j, k = triplets
    cosines = prototypes @ prototypes.T
    is_closer = class_cosines[i, j] >= class_cosines[i, k]
    return binary_cross_entropy_with_logits(cosines[i, j] - cosines[i, k], is_closer.float())


@torch.enable_grad()
def optimize_prototypes(
    class_count: int, dimension: int, rng: torch.Generator, class_vectors: Tensor | None = None
) -> Tensor:
    """Return unit vectors of shape (class_count, dimension), by projected gradient descent.

    With `class_vectors`, the descent starts near their principal components and adds a ranking
    loss.
    """
    prototypes = normalize(torch.randn(class_count, dimension, generator=rng))
    class_cosines = None
    if class_vectors is not None:
        class_vectors = normalize(class_vectors)
        class_cosines = class_vectors @ class_vectors.T
        pca = fit_pca(class_vectors)
        projections = normalize(pca.project(class_vectors, pca.components[:, :dimension]))
        projections = pad(projections, (0, dimension - projections.shape[1]))
        prototypes = normalize(prototypes / 10 + projections)
    velocity = torch.zeros_like(prototypes)
    for step in range(DESCENT_STEP_COUNT):
        progress = step / DESCENT_STEP_COUNT
        prototypes.requires_grad_()
        # In low dimensions, the nearest-neighbor loss alone lets pairs of prototypes merge.
        if progress < SMOOTH_LOSS_STEP_FRACTION:
            increase = INVERSE_TEMPERATURE_INCREASE * progress
            inverse_temperature = INITIAL_INVERSE_TEMPERATURE + increase
            loss = _compute_smooth_separation_loss(prototypes, inverse_temperature)
        else:
            loss = _compute_separation_loss(prototypes)
        if class_cosines is not None:
            triplets = torch.randint(class_count, (3, TRIPLETS_PER_STEP), generator=rng)
            loss = loss + _compute_ranking_loss(prototypes, class_cosines, triplets)
        (gradient,) = torch.autograd.grad(loss, prototypes)
        velocity.mul_(DESCENT_MOMENTUM).add_(gradient)
        learning_rate = LEARNING_RATE_PER_CLASS * class_count * (1 - progress)
        prototypes = normalize(prototypes.detach() - learning_rate * velocity)
    return prototypes


class TargetSubspace(nn.Module, ABC):
    """The axes of the embedding that represent one target, and the readout for that target."""

    def __init__(self, target: Outcome, loss_weight: float, has_bias: bool = True) -> None:
        super().__init__()
        self.target = target
        self.loss_weight = loss_weight
        self.readout = PlattScaling(target, has_bias)

    @abstractmethod
    def forward(self, embeddings: Tensor) -> Tensor:
        """Return the input of `readout`, of shape (row_count, output_count)."""

    @abstractmethod
    def compute_residuals(self, embeddings: Tensor, row_indices: Tensor) -> Tensor:
        """Return each row's target cosine, which its label sets, minus its actual cosine."""

    def compute_loss(self, embeddings: Tensor, row_indices: Tensor) -> Tensor:
        """Return `loss_weight` times the weighted mean squared residual."""
        residuals = self.compute_residuals(embeddings, row_indices)
        return self.loss_weight * (self.target.weights[row_indices] * residuals.square()).mean()


class NumericSubspace(TargetSubspace):
    """One axis, whose coordinate is a linear function of a numeric target.

    The range of the training labels maps to coordinates within `1 / sqrt(axis_count)` of 0, so that
    a unit vector can represent the extremes of all `axis_count` numeric targets at once.
    """

    def __init__(
        self, target: Outcome, loss_weight: float, axis: int, axis_count: int, train_slice: slice
    ) -> None:
        super().__init__(target, loss_weight)
        is_labeled = target.weights[train_slice] > 0
        low, high = target.values[train_slice][is_labeled].aminmax()
        self.axis = axis
        self.center = (high + low) / 2
        self.scale = (high - low) / 2 * axis_count**0.5

    def forward(self, embeddings: Tensor) -> Tensor:
        return embeddings[:, self.axis, None]

    def compute_residuals(self, embeddings: Tensor, row_indices: Tensor) -> Tensor:
        target_coordinates = (self.target.values[row_indices] - self.center) / self.scale
        return target_coordinates - embeddings[:, self.axis]


class CategoricalSubspace(TargetSubspace):
    """Consecutive axes from `start_axis`, with a fixed prototype for each class of a target."""

    prototypes: Tensor  # (class_count, axis_count)

    def __init__(
        self,
        target: Outcome,
        loss_weight: float,
        start_axis: int,
        prototypes: Tensor,
        has_bias: bool,
    ) -> None:
        super().__init__(target, loss_weight, has_bias or target.output_count == 1)
        self.axis_slice = slice(start_axis, start_axis + prototypes.shape[1])
        self.register_buffer("prototypes", prototypes)

    def _compute_cosines(self, embeddings: Tensor) -> Tensor:
        return normalize(embeddings[:, self.axis_slice]) @ self.prototypes.T

    def forward(self, embeddings: Tensor) -> Tensor:
        cosines = self._compute_cosines(embeddings)
        if self.target.output_count > 1:
            return cosines
        # With two opposite prototypes, the cosine 2p - 1 minimizes the loss for a probability p.
        # Its atanh is half the logit of p.
        return cosines[:, 1:].clamp(-MAX_BINARY_COSINE, MAX_BINARY_COSINE).atanh()

    def compute_residuals(self, embeddings: Tensor, row_indices: Tensor) -> Tensor:
        labels = self.target.values[row_indices, None].long()
        return 1 - self._compute_cosines(embeddings).gather(1, labels)[:, 0]


class PrototypeObjective(Objective):
    """Normalize the embedding, and sum the losses of one `TargetSubspace` for each target."""

    def __init__(self, subspaces: list[TargetSubspace]) -> None:
        super().__init__()
        self.subspaces = subspaces  # Unlike a `ModuleList`, a list keeps the element type.
        self.subspace_modules = nn.ModuleList(subspaces)  # Registers them in `state_dict`.

    def to_embedding(self, activations: Tensor) -> Tensor:
        return normalize(activations)

    def forward(self, embeddings: Tensor) -> Iterator[tuple[Outcome, Tensor]]:
        for subspace in self.subspaces:
            yield subspace.target, subspace.readout(subspace(embeddings))

    def compute_loss(self, embeddings: Tensor, row_indices: Tensor) -> Tensor:
        losses = [subspace.compute_loss(embeddings, row_indices) for subspace in self.subspaces]
        return torch.stack(losses).sum()

    def calibrate(self, embeddings: Tensor, row_slice: slice) -> None:
        for subspace in self.subspaces:
            subspace.readout.fit(subspace(embeddings), row_slice)


@dataclass(frozen=True, kw_only=True)
class PrototypeObjectiveFactory(ObjectiveFactory):
    """The options of `--objective prototypes`."""

    # The body's activations are mostly positive, so they cover the sphere only after a projection.
    needs_projection = True
    reads_class_vectors = True

    privileged: bool = option(True, "Use --class-vectors, if passed, to position the prototypes.")
    class_share: float = option(
        0.5,
        "Loss weight of categorical targets when there are also numeric targets.",
        low=0.01,
        high=0.99,
    )
    bias: bool = option(True, "Fit an intercept for each class in a multiclass readout.")

    def check_dimension(self, targets: list[Outcome], dimension: int) -> None:
        # In one dimension a cosine is always -1 or 1, so a categorical target needs two axes.
        categorical_count = sum(bool(target.classes) for target in targets)
        numeric_count = len(targets) - categorical_count
        min_dimension = numeric_count + max(1, 2 * categorical_count)
        if dimension < min_dimension:
            raise InfeasibleConfigError(
                f"the targets need an embedding dimension of at least {min_dimension}, but it is "
                f"{dimension}; pass --set encoder.output_width={min_dimension} or more"
            )

    def build_objective(
        self,
        targets: list[Outcome],
        train_slice: slice,
        class_vectors: Tensor | None,
        dimension: int,
        rng: torch.Generator,
    ) -> PrototypeObjective:
        numeric_targets = [target for target in targets if not target.classes]
        categorical_targets = [target for target in targets if target.classes]
        subspaces: dict[str, TargetSubspace] = {}
        for axis, target in enumerate(numeric_targets):
            subspaces[target.name] = NumericSubspace(
                target,
                loss_weight=1 - self.class_share if categorical_targets else 1,
                axis=axis,
                axis_count=len(numeric_targets),
                train_slice=train_slice,
            )
        remaining_axes = torch.arange(len(numeric_targets), dimension)
        axis_groups = remaining_axes.tensor_split(max(1, len(categorical_targets)))
        for target, axes in zip(categorical_targets, axis_groups, strict=False):
            uses_class_vectors = self.privileged and target is targets[0]
            prototypes = make_prototypes(
                len(target.classes), len(axes), rng, class_vectors if uses_class_vectors else None
            )
            subspaces[target.name] = CategoricalSubspace(
                target,
                loss_weight=self.class_share if numeric_targets else 1,
                start_axis=int(axes[0]),
                prototypes=prototypes,
                has_bias=self.bias,
            )
        return PrototypeObjective([subspaces[target.name] for target in targets])
