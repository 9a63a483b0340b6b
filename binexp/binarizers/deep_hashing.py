"""Trainable methods that preserve neighbors or pairwise labels: `dh`, `bdnn`, `dsh`, `spread`.

In the formulas, z is a batch of standardized vectors, h holds the network's real-valued outputs,
of shape (batch_size, bit_count), and b holds the corresponding bits as -1 and 1.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from binexp.binarizers.base import Inputs
from binexp.binarizers.pairs import compute_pair_labels, compute_squared_distances
from binexp.binarizers.trainable import (
    PARTIAL_WHITENING,
    Layer,
    SupervisedBinarizer,
    Trainable,
    compute_signs,
)
from binexp.fields import option
from binexp.neighbors.euclidean import find_nearest_rows
from binexp.nn.layers import autocast_bfloat16, find_labeled_rows
from binexp.options import NEIGHBOR_COUNT

BDNN_DECODER_REGULARIZATION = 1e-2  # ridge penalty of the decoder's initialization
TRIPLET_NEGATIVE_RANK = 50  # A row's negative is its neighbor of this rank in the output space.
# The default KoLeo weight is a power law in the bit count, fitted to the authors' tuned values.
KOLEO_BASE_WEIGHT = 0.05
KOLEO_BASE_BIT_COUNT = 16
KOLEO_DECAY_EXPONENT = 2.5


@dataclass(frozen=True, kw_only=True)
class DH(Trainable):
    """Deep hashing: tanh layers with nearly binary, high-variance outputs.

    Liong et al., 2015. The loss is half of

        |b - h|^2 - variance * var(h) + orthogonal * sum over layers of |W^T W - I|^2,

    and the supervised variant (SDH) also subtracts `pairs` times the class separation. Unlike in
    the paper, each term is a mean over rows and bits, so that the weights suit any size.
    """

    supervised: bool = option(False, "Also maximize the separation of the classes (SDH).")
    variance: float = option(1.0, "Weight of the reward for output variance.", low=0)
    orthogonal: float = option(10.0, "Weight of each layer's orthogonality penalty.", low=0)
    pairs: float = option(
        1.0, "Weight of the reward for class separation.", low=0, only_if=("supervised", True)
    )

    @property
    def needs_labels(self) -> bool:
        return self.supervised

    def layer(self, inputs: Inputs, rng: torch.Generator) -> "DHLayer":
        return DHLayer(self, inputs, rng)


class DHLayer(Layer):
    """The network of `DH`: two tanh layers, initialized from ITQ."""

    soft_bit_function = "tanh"

    def __init__(self, method: DH, inputs: Inputs, rng: torch.Generator) -> None:
        super().__init__(inputs, [method.hashes, method.hashes], rng)
        self.method = method
        self.initialize_from_itq()
        # The orthogonality penalty is relative to each layer's initial mean squared column norm.
        self.initial_squared_norms = [
            float(linear.weight.detach().square().sum(dim=0).mean())
            for linear in self.linear_layers
        ]

    def loss(self, z: Tensor, row_indices: Tensor) -> Tensor:
        method = self.method
        h = self(z).tanh()
        quantization_error = (compute_signs(h) - h).square().mean()
        loss = quantization_error - method.variance * h.var(dim=0, correction=0).mean()
        for linear, squared_norm in zip(
            self.linear_layers, self.initial_squared_norms, strict=True
        ):
            gram = linear.weight.T @ linear.weight / squared_norm
            loss += method.orthogonal * _compute_squared_distance_to_identity(gram) / len(gram)
        if method.supervised:
            is_similar, pair_weights = compute_pair_labels(self.inputs.targets[0], row_indices)
            loss -= method.pairs * compute_class_separation(h, is_similar, pair_weights)
        return loss / 2

    def score(self, val_vectors: Tensor) -> float:
        if self.method.supervised:
            return self.compute_negative_validation_loss(val_vectors)
        return self.compute_validation_recall()


def compute_class_separation(h: Tensor, is_similar: Tensor, pair_weights: Tensor) -> Tensor:
    """Return the mean squared distance per bit of dissimilar pairs, minus that of similar pairs."""
    squared_distances = compute_squared_distances(h) / h.shape[1]

    def compute_mean_distance(weights: Tensor) -> Tensor:
        return (weights * squared_distances).sum() / weights.sum().clamp(min=1)

    between_classes = compute_mean_distance(pair_weights * (1 - is_similar))
    within_classes = compute_mean_distance(pair_weights * is_similar)
    return between_classes - within_classes


def _compute_squared_distance_to_identity(matrix: Tensor) -> Tensor:
    return (matrix - torch.eye(len(matrix))).square().sum()


@dataclass(frozen=True, kw_only=True)
class BDNN(Trainable):
    """Binary deep neural network: outputs tied to bits that reconstruct the vector or fit labels.

    Do et al., 2016. With auxiliary bits b, a linear decoder D and n rows, the loss is half of

        |z - b D|^2 + tie * |h - b|^2 + independence * |h^T h / n - I|^2 + balance * |mean(h)|^2.

    The supervised variant (SH-BDNN) replaces the first term with |h h^T / bit_count - S|^2, where S
    is 1 for similar pairs and -1 otherwise. Unlike in the paper, b is solved for each batch, and
    each term is a mean.
    """

    supervised: bool = option(False, "Fit pairwise labels instead of reconstructing (SH-BDNN).")
    tie: float = option(0.05, "Weight of the outputs' distance to the auxiliary bits.", low=0)
    independence: float = option(0.01, "Weight of the penalty on bit correlations.", low=0)
    balance: float = option(0.01, "Weight of the penalty on squared bit means.", low=0)

    @property
    def needs_labels(self) -> bool:
        return self.supervised

    def layer(self, inputs: Inputs, rng: torch.Generator) -> "BDNNLayer":
        return BDNNLayer(self, inputs, rng)


class BDNNLayer(Layer):
    """The network of `BDNN`: two layers, initialized from ITQ, and a linear decoder."""

    def __init__(self, method: BDNN, inputs: Inputs, rng: torch.Generator) -> None:
        super().__init__(inputs, [method.hashes, method.hashes], rng)
        self.method = method
        self.initialize_from_itq()
        z = self.standardize(self.train_sample)
        bits = compute_signs(self(z).detach())
        gram = bits.T @ bits / len(z) + BDNN_DECODER_REGULARIZATION * torch.eye(method.hashes)
        # (bit_count, dimension)
        self.decoder = nn.Parameter(torch.linalg.solve(gram, bits.T @ z / len(z)))

    def loss(self, z: Tensor, row_indices: Tensor) -> Tensor:
        method = self.method
        h = self(z)
        bits = compute_signs(h)
        bit_count = h.shape[1]
        if method.supervised:
            is_similar, pair_weights = compute_pair_labels(self.inputs.targets[0], row_indices)
            residuals = h @ h.T / bit_count - (2 * is_similar - 1)
            loss = (pair_weights * residuals.square()).mean()
        else:
            with torch.no_grad():
                linear_term = z @ self.decoder.T + method.tie * z.shape[1] / bit_count * h
                bits = update_auxiliary_bits(bits, linear_term, self.decoder)
            loss = (z - bits @ self.decoder).square().mean()
        correlation_penalty = _compute_squared_distance_to_identity(h.T @ h / len(h)) / bit_count
        quantization_error = (h - bits).square().mean()
        loss += method.tie * quantization_error + method.independence * correlation_penalty
        balance_penalty = h.mean(dim=0).square().mean()
        return (loss + method.balance * balance_penalty) / 2

    def score(self, val_vectors: Tensor) -> float:
        if self.method.supervised:
            return self.compute_negative_validation_loss(val_vectors)
        return self.compute_validation_recall()


def update_auxiliary_bits(bits: Tensor, linear_term: Tensor, decoder: Tensor) -> Tensor:
    """Return `bits` after one pass of discrete cyclic coordinate descent over its columns.

    The objective is |bits @ decoder|^2 / 2 - <bits, linear_term>. `bits` holds -1 and 1, and both
    it and `linear_term` have shape (row_count, bit_count). Each column update is exact.
    """
    bit_columns = bits.T.cpu().numpy().copy()
    linear_columns = linear_term.T.contiguous().cpu().numpy()
    off_diagonal_gram = (decoder @ decoder.T).fill_diagonal_(0).cpu().numpy()
    for k, gram_row in enumerate(off_diagonal_gram):
        interaction = np.einsum("j,jn->n", gram_row, bit_columns)
        bit_columns[k] = np.where(linear_columns[k] > interaction, 1, -1)
    return torch.from_numpy(bit_columns).T.to(bits)


@dataclass(frozen=True, kw_only=True)
class DSH(SupervisedBinarizer):
    """Deep supervised hashing: a contrastive loss on pairs, with a margin of half the bits.

    Liu et al., 2016. `compute_contrastive_loss` defines the loss.
    """

    weight: float = option(0.01, "Weight of the outputs' L1 distance to -1 or 1.", low=0)

    def layer(self, inputs: Inputs, rng: torch.Generator) -> "DSHLayer":
        return DSHLayer(self, inputs, rng)


class DSHLayer(Layer):
    """The network of `DSH`: one linear layer, trained on the labeled rows of the first target."""

    def __init__(self, method: DSH, inputs: Inputs, rng: torch.Generator) -> None:
        super().__init__(inputs, [method.hashes], rng, whitening_regularization=PARTIAL_WHITENING)
        self.quantization_weight = method.weight

    def get_training_indices(self) -> Tensor:
        return find_labeled_rows(self.inputs.targets[:1], self.train_slice)

    def loss(self, z: Tensor, row_indices: Tensor) -> Tensor:
        is_similar, pair_weights = compute_pair_labels(self.inputs.targets[0], row_indices)
        return compute_contrastive_loss(self(z), is_similar, pair_weights, self.quantization_weight)

    def score(self, val_vectors: Tensor) -> float:
        return self.compute_negative_validation_loss(val_vectors)


def compute_contrastive_loss(
    h: Tensor, is_similar: Tensor, pair_weights: Tensor, quantization_weight: float
) -> Tensor:
    """Return the mean pair loss of DSH, plus `quantization_weight` times the mean of ||h| - 1|_1.

    At a squared distance d, a similar pair has the loss d / 2, and a dissimilar pair has the loss
    max(margin - d, 0) / 2. The margin is the value of d for codes that differ in half their bits.

    For a fixed set of pairs within the margin, the loss is linear in d. It is therefore computed as
    a quadratic form of a graph Laplacian, and autograd records no tensor of all pairs.
    """
    margin = 2 * h.shape[1]
    similar_weights = pair_weights * is_similar
    is_within_margin = (compute_squared_distances(h.detach()) < margin).float()
    violation_weights = is_within_margin.mul_(pair_weights - similar_weights)
    coefficients = similar_weights.sub_(violation_weights)  # of each pair's d
    laplacian_product = coefficients.sum(dim=1, keepdim=True) * h - coefficients @ h
    weighted_distance_sum = 2 * (h * laplacian_product).sum()
    pair_loss = (weighted_distance_sum + margin * violation_weights.sum()) / is_similar.numel()
    quantization_error = (h.abs() - 1).abs().sum(dim=1).mean()
    return pair_loss / 2 + quantization_weight * quantization_error


@dataclass(frozen=True, kw_only=True)
class Spread(Trainable):
    """A network that preserves neighbors and distributes its outputs uniformly on a sphere.

    The catalyzer of Sablayrolles et al., 2019, with one hidden layer. For L2-normalized outputs,
    the loss is max(|anchor - positive| - |anchor - negative|, 0) + weight * KoLeo.
    """

    weight: float | None = option(
        None, "Weight of the KoLeo loss; by default 0.05 up to 16 bits, and less above.", low=0
    )
    hidden: int = option(512, "Number of hidden units.", low=1, high=4_096)
    epochs: int = option(20, "Maximum number of epochs, of 100 steps each.", low=1, high=100_000)

    def layer(self, inputs: Inputs, rng: torch.Generator) -> "SpreadLayer":
        return SpreadLayer(self, inputs, rng)


class SpreadLayer(Layer):
    """The network of `Spread`, trained on triplets from `train_sample`.

    A positive is a random one of the anchor's nearest neighbors in the input space. The negatives
    are neighbors in the output space, and are recomputed in each epoch.
    """

    soft_bit_function = "sphere"

    def __init__(self, method: Spread, inputs: Inputs, rng: torch.Generator) -> None:
        super().__init__(inputs, [method.hidden, method.hashes], rng)
        default_weight = (
            KOLEO_BASE_WEIGHT * min(1, KOLEO_BASE_BIT_COUNT / method.hashes) ** KOLEO_DECAY_EXPONENT
        )
        self.koleo_weight = default_weight if method.weight is None else method.weight
        self.sample_z = self.standardize(self.train_sample)
        neighbor_indices = find_nearest_rows(self.sample_z, self.sample_z, NEIGHBOR_COUNT + 1)
        self.positive_indices = neighbor_indices[:, 1:]  # The first neighbor is the row itself.
        # Small weights keep tanh nearly linear, so that the initial code is as good as LSH.
        self.linear_layers[0].weight.data /= 3

    def get_training_indices(self) -> Tensor:
        return torch.arange(len(self.sample_z))

    def begin_epoch(self) -> None:
        super().begin_epoch()
        with torch.no_grad():
            points = normalize(self(self.sample_z))
        self.negative_indices = find_nearest_rows(points, points, TRIPLET_NEGATIVE_RANK + 1)[:, -1]

    def loss(self, z: Tensor, row_indices: Tensor) -> Tensor:
        positive_count = self.positive_indices.shape[1]
        positive_ranks = torch.randint(positive_count, (len(row_indices),), generator=self.rng)
        positive_indices = self.positive_indices[row_indices, positive_ranks]
        negative_indices = self.negative_indices[row_indices]
        neighbor_z = self.sample_z[torch.cat([positive_indices, negative_indices])]
        with autocast_bfloat16(z):
            h = self(torch.cat([z, neighbor_z]))
        anchors, positives, negatives = normalize(h.float()).chunk(3)
        positive_distances = (anchors - positives).norm(dim=1)
        negative_distances = (anchors - negatives).norm(dim=1)
        triplet_loss = (positive_distances - negative_distances).relu().mean()
        return triplet_loss + self.koleo_weight * compute_koleo_loss(anchors)

    def score(self, val_vectors: Tensor) -> float:
        return self.compute_validation_recall()


def compute_koleo_loss(points: Tensor) -> Tensor:
    """Return minus the mean log distance from each unit vector in `points` to its nearest neighbor.

    Up to constants, this is minus the Kozachenko-Leonenko estimate of differential entropy.
    """
    cosines = (points @ points.T).detach().fill_diagonal_(-2)  # -2 excludes the point itself.
    neighbors = points.index_select(0, cosines.max(dim=1).indices)
    squared_distances = (points - neighbors).square().sum(dim=1)
    return -(squared_distances + 1e-8).log().mean() / 2
