"""Binarizers that are trained by gradient descent.

A `Trainable` method builds a `Layer`, which defines a network, a loss and a validation score.
`train_layer` trains it, on the frozen embedding or jointly with the encoder, and returns an
`MLPHash`.

With `cell_bits == 1`, each bit is the sign of one output. Otherwise the outputs form blocks of
2^cell_bits, and the code stores the argmax of each block.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, pairwise
from statistics import fmean
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from binexp.binarizers.base import (
    FLOAT_QUERY,
    HAMMING,
    Binarizer,
    Inputs,
    TruncatableModel,
    check_bit_count,
)
from binexp.binarizers.planes import Planes
from binexp.codes.packed import Codes
from binexp.core.device import to_cpu, use_cpu
from binexp.core.linalg import CHUNK_ROW_COUNT, fit_itq_rotation, fit_pca, map_chunks
from binexp.exceptions import InputError
from binexp.fields import option
from binexp.neighbors.euclidean import find_nearest_rows
from binexp.neighbors.hamming import compute_paired_distances, find_nearest_codes
from binexp.nn.layers import Linear
from binexp.nn.trainer import (
    EarlyStopping,
    OptimizerConfig,
    choose_batch_size,
    make_shuffled_batches,
    train_modules,
)
from binexp.options import NEIGHBOR_COUNT

MAX_TRAINABLE_BIT_COUNT = 1_024

# Initialization.
LAYER_SAMPLE_ROW_COUNT = 10_000
ITQ_INITIALIZATION_STEP_COUNT = 20
# Whitening regularizers, relative to the largest variance.
NO_WHITENING = 1e6  # Preserves distances, up to a scale.
PARTIAL_WHITENING = 1.0  # Shrinks only the leading principal components.

# Optimization.
EPOCH_STEP_COUNT = 100  # Constant, so that training time does not grow with the row count.
MAX_BATCH_SIZE = 512
MAX_CACHED_FLOAT_COUNT = 1 << 25  # Larger training sets are standardized batch by batch.
LAYER_OPTIMIZER_CONFIG = OptimizerConfig(weight_decay=0.01)
LOG_SCALE_MULTIPLIER = 10  # The output scale learns this many times faster than the weights.
# The encoder starts at its best epoch, and overfits at a higher learning rate.
ENCODER_LEARNING_RATE_FACTOR = 0.1

# Validation.
VALIDATION_BATCH_SIZE = 512
MAX_VALIDATION_BATCH_COUNT = 8
RECALL_QUERY_COUNT = 500
LEVEL_OF_BIN_ROW_COUNT = 1_024

# Functions from outputs to soft bits in [0, 1]. Bundles store the keys, so they must not change.
SOFT_BIT_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": lambda outputs: (outputs.tanh() + 1) / 2,
    # For outputs that are trained toward -1 and 1.
    "signs": lambda outputs: (outputs.clamp(-1, 1) + 1) / 2,
    # For outputs that are trained on the unit sphere.
    "sphere": lambda outputs: SOFT_BIT_FUNCTIONS["signs"](
        normalize(outputs) * outputs.shape[1] ** 0.5
    ),
}


def split_into_blocks(outputs: Tensor, cell_bits: int) -> Tensor:
    """Reshape (row_count, output_count) to (row_count, block_count, 2^cell_bits)."""
    return outputs.unflatten(1, (-1, 1 << cell_bits))


def binarize_scores(outputs: Tensor, cell_bits: int) -> Tensor:
    """Return the 0/1 indicators of `outputs`: `outputs > 0`, or each block's one-hot argmax."""
    if cell_bits == 1:
        return (outputs > 0).float()
    blocks = split_into_blocks(outputs, cell_bits)
    max_indices = blocks.max(2, keepdim=True).indices
    return torch.zeros_like(blocks).scatter_(2, max_indices, 1).flatten(1)


def compute_signs(outputs: Tensor) -> Tensor:
    """Return 1 where `outputs > 0` and -1 elsewhere. Unlike `torch.sign`, it never returns 0."""
    return 2 * binarize_scores(outputs, 1) - 1


def apply_straight_through(hard: Tensor, soft: Tensor) -> Tensor:
    """Return exactly `hard`, with the gradient of `soft`: the straight-through estimator."""
    return hard + (soft - soft.detach())


def compute_level_of_bin(soft_codes: Tensor, cell_bits: int) -> float:
    """Return the level of binarization: 0 if all soft codes are uniform, and 1 if all are binary.

    It is the mean largest probability of a bit or block, rescaled to [0, 1].
    """
    if cell_bits == 1:
        return float((2 * soft_codes - 1).abs().mean())
    block_size = 1 << cell_bits
    mean_max_probability = float(split_into_blocks(soft_codes, cell_bits).amax(dim=2).mean())
    return (block_size * mean_max_probability - 1) / (block_size - 1)


@dataclass(frozen=True, eq=False)
class MLPHash(TruncatableModel):
    """A model that binarizes the outputs of a multilayer perceptron with tanh activations."""

    mean: Tensor  # (dimension,)
    weights: list[Tensor]  # (input_count, output_count) for each layer
    biases: list[Tensor]  # (output_count,) for each layer
    soft_bit_function: str  # a key of `SOFT_BIT_FUNCTIONS`
    cell_bits: int
    level_of_bin_curve: list[float] = field(default_factory=list)  # level of bin after each epoch

    @property
    def distance(self) -> str:
        return HAMMING if self.cell_bits == 1 else FLOAT_QUERY

    def truncate(self, bit_count: int) -> Self:
        weights = [*self.weights[:-1], self.weights[-1][:, :bit_count].clone()]
        biases = [*self.biases[:-1], self.biases[-1][:bit_count]]
        return replace(self, weights=weights, biases=biases)

    def compute_hidden(self, x: Tensor) -> Tensor:
        """Return the inputs of the last layer."""
        x = x - self.mean
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            x = torch.addmm(bias, x, weight).tanh_()
        return x

    def compute_scores(self, x: Tensor) -> Tensor:
        return torch.addmm(self.biases[-1], self.compute_hidden(x), self.weights[-1])

    def encode(self, x: Tensor) -> Codes:
        if self.cell_bits == 1:
            planes = Planes(self.weights[-1], -self.biases[-1])
            hidden_chunks = map(self.compute_hidden, x.split(CHUNK_ROW_COUNT))
            return Codes.concatenate(map(planes.encode, hidden_chunks), len(x))

        def find_max_indices(chunk: Tensor) -> Tensor:
            return split_into_blocks(self.compute_scores(chunk), self.cell_bits).max(dim=2).indices

        return Codes.from_centroid_ids(map_chunks(find_max_indices, x).numpy(), self.cell_bits)

    def compute_soft_code(self, x: Tensor) -> Tensor:
        """Return the indicators before rounding, in [0, 1]: soft bits, or each block's softmax."""
        scores = self.compute_scores(x)
        if self.cell_bits == 1:
            return SOFT_BIT_FUNCTIONS[self.soft_bit_function](scores)
        return split_into_blocks(scores, self.cell_bits).softmax(dim=2).flatten(1)


class Layer(nn.Module, ABC):
    """The network, loss and validation score of a trainable binarizer.

    The network is a multilayer perceptron with tanh activations and a linear last layer. It reads
    *standardized* vectors `z`: principal components, scaled to a mean variance of 1. A subclass
    implements `loss` and `score`.

    Parameters
    ----------
    inputs : Inputs
        The training and validation data.
    layer_sizes : Sequence[int]
        The number of outputs of each linear layer. The last is the number of indicators.
    rng : torch.Generator
        The generator for the initial weights, the batch order and any sampling in `loss`.
    whitening_regularization : float, default NO_WHITENING
        Variances far above this fraction of the largest one are equalized by `standardize`.
    cell_bits : int, default 1
        1 for sign bits, or the number of bits in the argmax index of each block of outputs.

    Attributes
    ----------
    softening : str
        The key in `SOFT_BIT_FUNCTIONS` that matches the values to which `loss` trains the outputs.
    train_slice, val_slice : slice
        The training and validation rows of `inputs.targets` and `inputs.logits`.
    epoch : int
        The current epoch, counted from 1; 0 before training.
    log_scale : nn.Parameter
        The outputs are multiplied by `exp(LOG_SCALE_MULTIPLIER * log_scale)`. It stays 0 unless a
        subclass sets its `requires_grad`.
    """

    soft_bit_function = "signs"

    def __init__(
        self,
        inputs: Inputs,
        layer_sizes: Sequence[int],
        rng: torch.Generator,
        *,
        whitening_regularization: float = NO_WHITENING,
        cell_bits: int = 1,
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.rng = rng
        self.cell_bits = cell_bits
        self.train_slice = slice(len(inputs.train))
        self.val_slice = slice(len(inputs.train), len(inputs.train) + len(inputs.val))
        self.epoch = 0
        pca = fit_pca(self.train_sample)
        self.mean = pca.mean
        self.whitening = pca.compute_whitening(whitening_regularization)
        shapes = pairwise([len(self.mean), *layer_sizes])
        self.linears = nn.ModuleList(Linear(*shape, rng, gain=3**0.5) for shape in shapes)
        self.log_scale = nn.Parameter(torch.zeros(()), requires_grad=False)

    @abstractmethod
    def loss(self, z: Tensor, row_indices: Tensor) -> Tensor:
        """Compute the training loss of a batch.

        Parameters
        ----------
        z : Tensor of shape (batch_size, dimension)
            Standardized vectors. `self(z)` computes their outputs.
        row_indices : Tensor of shape (batch_size,)
            Their indices in `inputs.targets` and `inputs.logits`.

        Returns
        -------
        Tensor
            The scalar to minimize.
        """

    @abstractmethod
    def score(self, val_vectors: Tensor) -> float:
        """Compute the validation score, which selects the best epoch and stops training.

        `compute_negative_validation_loss` and `compute_validation_recall` are common choices.

        Parameters
        ----------
        val_vectors : Tensor of shape (val_row_count, dimension)
            The validation vectors, not standardized. In joint training, they come from the
            current encoder.

        Returns
        -------
        float
            The score; higher is better.
        """

    @property
    def train_sample(self) -> Tensor:
        """The first `LAYER_SAMPLE_ROW_COUNT` training vectors, not standardized."""
        return self.inputs.train[:LAYER_SAMPLE_ROW_COUNT]

    @property
    def linear_layers(self) -> list[Linear]:
        """`linears` as a typed list."""
        return [linear for linear in self.linears if isinstance(linear, Linear)]

    def standardize(self, x: Tensor) -> Tensor:
        """Map vectors of shape (row_count, dimension) to network inputs `z` of the same shape."""
        return (x - self.mean) @ self.whitening

    def forward(self, z: Tensor) -> Tensor:
        """Map standardized vectors to outputs of shape (row_count, layer_sizes[-1])."""
        for linear in self.linears[:-1]:
            z = linear(z).tanh()
        return self.linears[-1](z) * (LOG_SCALE_MULTIPLIER * self.log_scale).exp()

    def to_model(self) -> MLPHash:
        """Return a model with a copy of the weights that includes the whitening and the scale."""
        weights = [linear.weight.detach().clone() for linear in self.linear_layers]
        biases = [linear.bias.detach().clone() for linear in self.linear_layers]
        scale = (LOG_SCALE_MULTIPLIER * self.log_scale.detach()).exp()
        weights[0] = self.whitening @ weights[0]
        weights[-1] = weights[-1] * scale
        biases[-1] = biases[-1] * scale
        return MLPHash(self.mean, weights, biases, self.soft_bit_function, self.cell_bits)

    def fit_itq_weights(self, bit_count: int) -> Tensor:
        """Return W, (dimension, bit_count), such that `z @ W` has variance 1 and ITQ's signs."""
        z = self.standardize(self.train_sample)
        projections = z[:, :bit_count]  # The columns of z are principal components.
        component_count = projections.shape[1]
        padded = pad(projections, (0, bit_count - component_count))
        rotation = fit_itq_rotation(padded, ITQ_INITIALIZATION_STEP_COUNT, self.rng)
        rotation = rotation[:component_count]
        std = (projections @ rotation).std().clamp(min=1e-6)
        return pad(rotation / std, (0, 0, 0, z.shape[1] - component_count))

    def initialize_from_itq(self) -> None:
        """Set the first layer to ITQ's projection and the others, of equal size, to identities."""
        first_layer, *later_layers = self.linear_layers
        bit_count = first_layer.weight.shape[1]
        first_layer.weight.data.copy_(self.fit_itq_weights(bit_count))
        for linear in later_layers:
            linear.weight.data = torch.eye(bit_count)

    def begin_epoch(self) -> None:
        """Increment `epoch`. `train_layer` calls this before the first batch of each epoch."""
        self.epoch += 1

    def get_batch_size(self, row_count: int) -> int:
        """Return the batch size for training on `row_count` rows."""
        return choose_batch_size(4 * row_count, MAX_BATCH_SIZE)

    def get_training_indices(self) -> Tensor:
        """Return the indices of the rows that batches are drawn from; by default, all of them."""
        return torch.arange(len(self.inputs.train))

    def compute_negative_validation_loss(self, val_vectors: Tensor) -> float:
        """Return minus the mean `loss` of up to `MAX_VALIDATION_BATCH_COUNT` validation batches."""
        row_indices = len(self.inputs.train) + torch.arange(len(val_vectors))
        # Use strided batches, because consecutive rows may have the same group or timestamp.
        stride = max(1, len(val_vectors) // VALIDATION_BATCH_SIZE)
        losses = []
        for offset in range(min(stride, MAX_VALIDATION_BATCH_COUNT)):
            z = self.standardize(val_vectors[offset::stride])
            losses.append(float(self.loss(z, row_indices[offset::stride])))
        return -fmean(losses)

    def compute_validation_recall(self, prefix_bit_counts: Sequence[int] = ()) -> float:
        """Compute the recall of a Hamming search of `train_sample` for validation queries.

        A true Euclidean neighbor counts if it is in the nearest 1% of the codes (or the nearest
        `NEIGHBOR_COUNT`, if that is more) however ties are broken. The vectors are those of
        `inputs`, even in joint training.

        Parameters
        ----------
        prefix_bit_counts : Sequence[int]
            The lengths of the code prefixes to evaluate too. Each is a multiple of 8.

        Returns
        -------
        float
            The mean recall of the full code and the prefixes.
        """
        model = to_cpu(self.to_model())
        neighbor_indices = self._true_neighbor_indices
        with use_cpu():
            database_codes = model.encode(self.train_sample.cpu()).packed
            query_codes = model.encode(self._recall_queries.cpu()).packed
        cutoff_rank = max(NEIGHBOR_COUNT, len(database_codes) // 100) + 1

        def compute_prefix_recall(byte_count: int) -> float:
            queries = query_codes[:, :byte_count]
            database = database_codes[:, :byte_count]
            radii = find_nearest_codes(queries, database, cutoff_rank).distances[:, -1:]
            distances = compute_paired_distances(queries[:, None], database[neighbor_indices])
            return float((distances < radii).mean())

        byte_counts = [bit_count // 8 for bit_count in prefix_bit_counts]
        byte_counts.append(database_codes.shape[1])
        return fmean(map(compute_prefix_recall, byte_counts))

    @property
    def _recall_queries(self) -> Tensor:
        return self.inputs.val[:RECALL_QUERY_COUNT]

    @cached_property
    def _true_neighbor_indices(self) -> np.ndarray:
        indices = find_nearest_rows(self._recall_queries, self.train_sample, NEIGHBOR_COUNT)
        return indices.cpu().numpy()


@dataclass(frozen=True)
class JointEncoder:
    """An encoder that is fine-tuned while a `Layer` trains."""

    network: nn.Module
    embed_batch: Callable[[Tensor], tuple[Tensor, Tensor]]  # row indices -> (vectors, encoder loss)
    embed_validation_rows: Callable[[], Tensor]  # returns the validation vectors


@dataclass(frozen=True, kw_only=True)
class Trainable(Binarizer):
    """A method that trains a `Layer` with AdamW and early stopping. Subclasses implement `layer`.

    Parameters
    ----------
    hashes : int
        The number of bits, at most `MAX_TRAINABLE_BIT_COUNT`.
    joint : bool, default False
        Whether to fine-tune a copy of the encoder too.
    epochs : int, default 40
        The maximum number of epochs, each of `EPOCH_STEP_COUNT` steps.
    patience : int, default 4
        The number of epochs without a better `Layer.score` after which training stops.
    rate : float, default 0.001
        The learning rate.
    """

    uses_device = True
    has_soft_codes = True

    joint: bool = option(False, "Also fine-tune a copy of the encoder.")
    epochs: int = option(40, "Maximum number of epochs, of 100 steps each.", low=1, high=100_000)
    patience: int = option(
        4, "Stop after this many epochs without a better validation score.", low=1, high=100_000
    )
    rate: float = option(1e-3, "Learning rate of AdamW.", low=1e-8)

    @property
    def trains_encoder(self) -> bool:
        return self.joint

    def check(self, dimension: int) -> None:
        check_bit_count(self.hashes, maximum=MAX_TRAINABLE_BIT_COUNT)

    @abstractmethod
    def layer(self, inputs: Inputs, rng: torch.Generator) -> Layer:
        """Build the untrained network.

        Parameters
        ----------
        inputs : Inputs
            The training and validation data.
        rng : torch.Generator
            The only source of randomness.

        Returns
        -------
        Layer
            A network whose outputs determine `hashes` bits.
        """

    def fit(
        self, inputs: Inputs, rng: torch.Generator, joint_encoder: JointEncoder | None = None
    ) -> MLPHash:
        """Train the network that `layer` builds.

        Parameters
        ----------
        inputs : Inputs
            The training and validation data.
        rng : torch.Generator
            The only source of randomness.
        joint_encoder : JointEncoder, optional
            An encoder that computes the vectors of each batch, and is fine-tuned in place.

        Returns
        -------
        MLPHash
            The model of the epoch with the best validation score.

        Raises
        ------
        DivergenceError
            If a validation score is not finite.
        """
        early_stopping = EarlyStopping(self.epochs, self.patience)
        return train_layer(self.layer(inputs, rng), early_stopping, self.rate, joint_encoder)


@dataclass(frozen=True, kw_only=True)
class SupervisedBinarizer(Trainable):
    """A trainable method that requires a target."""

    @property
    def needs_labels(self) -> bool:
        return True


def check_encoder_not_required(method: Binarizer, method_name: str) -> None:
    """Raise `InputError` if `method` trains an encoder, which precomputed vectors do not have."""
    if method.trains_encoder:
        raise InputError(
            f"{method_name}.joint=true trains the encoder, but precomputed vectors have no "
            f"encoder; set {method_name}.joint=false"
        )


def train_layer(
    layer: Layer,
    early_stopping: EarlyStopping,
    learning_rate: float,
    joint_encoder: JointEncoder | None = None,
) -> MLPHash:
    """Train `layer`, and `joint_encoder` if there is one. Return the model of the best epoch."""
    inputs = layer.inputs
    training_indices = layer.get_training_indices()
    batch_size = layer.get_batch_size(len(training_indices))
    batches = _cycle_batches(training_indices, batch_size, layer.rng)
    level_curve = []

    cached_z = None
    if joint_encoder is None and inputs.train.numel() <= MAX_CACHED_FLOAT_COUNT:
        cached_z = layer.standardize(inputs.train)

    def iterate_epoch_batches() -> Iterator[Tensor]:
        layer.begin_epoch()
        return islice(batches, EPOCH_STEP_COUNT)

    def compute_loss(row_indices: Tensor) -> Tensor:
        if cached_z is not None:
            return layer.loss(cached_z.index_select(0, row_indices), row_indices)
        if joint_encoder is None:
            vectors = inputs.train.index_select(0, row_indices)
            return layer.loss(layer.standardize(vectors), row_indices)
        # Without the encoder's loss, a collapsed embedding could minimize the layer's loss.
        vectors, encoder_loss = joint_encoder.embed_batch(row_indices)
        return encoder_loss + layer.loss(layer.standardize(vectors), row_indices)

    def validate_epoch() -> float:
        val_vectors = inputs.val if joint_encoder is None else joint_encoder.embed_validation_rows()
        soft_codes = layer.to_model().compute_soft_code(val_vectors[:LEVEL_OF_BIN_ROW_COUNT])
        level_curve.append(compute_level_of_bin(soft_codes, layer.cell_bits))
        return layer.score(val_vectors)

    learning_rates: dict[nn.Module, float] = {layer: learning_rate}
    if joint_encoder is not None:
        learning_rates[joint_encoder.network] = ENCODER_LEARNING_RATE_FACTOR * learning_rate
    train_modules(
        learning_rates,
        iterate_epoch_batches,
        compute_loss,
        validate_epoch,
        early_stopping,
        LAYER_OPTIMIZER_CONFIG,
    )
    return replace(layer.to_model(), level_of_bin_curve=level_curve)


def _cycle_batches(row_indices: Tensor, batch_size: int, rng: torch.Generator) -> Iterator[Tensor]:
    """Yield batches of `row_indices` indefinitely, reshuffling them after each pass."""
    while True:
        yield from make_shuffled_batches(row_indices, batch_size, rng)
