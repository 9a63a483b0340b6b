"""The two networks of `distil`, each a ReLU layer with a linear skip connection.

`StudentLayer` approximates the baseline's logits as a function of the vectors, because a fitted
binarizer receives only vectors. `NeighborDistillationLayer` learns a nested code without labels.
"""

from dataclasses import replace

import torch
from torch import Tensor

from binexp.binarizers.base import Inputs
from binexp.binarizers.pairs import compute_squared_distances
from binexp.binarizers.trainable import NO_WHITENING, PARTIAL_WHITENING, Layer, MLPHash, train_layer
from binexp.core.linalg import PCAModel, solve_ridge
from binexp.core.outcomes import RowSelector
from binexp.nn.layers import Linear, autocast_bfloat16
from binexp.nn.trainer import EarlyStopping

# A linear map replaces the student if it leaves at most this fraction of the logits' variance.
MAX_UNEXPLAINED_VARIANCE_FRACTION = 1e-3
LINEAR_FIT_WHITENING_REGULARIZATION = 1e-7
STUDENT_HIDDEN_UNIT_COUNT = 256
MAX_STUDENT_EPOCH_COUNT = 12
STUDENT_PATIENCE_EPOCH_COUNT = 2
STUDENT_LEARNING_RATE = 3e-3

NEIGHBOR_BATCH_SIZE = 1_024
MIN_TRAINED_PREFIX_BIT_COUNT = 16
MIN_ITQ_PREFIX_BIT_COUNT = 64
INITIAL_OUTPUT_STD = 1.3
MIX_COEFFICIENT = 0.15  # Augmentation against overfitting: z += MIX_COEFFICIENT * z[permutation].
EUCLIDEAN_TEMPERATURE_FACTOR = 0.05  # times the mean distance to the nearest neighbor
HAMMING_TEMPERATURE_FACTOR = 0.5  # times the square root of the bit count
SELF_DISTANCE = 1e4  # Excludes a row from the softmax over its neighbors.
MIN_SOFTMAX_LOGIT = -40  # Lower logits give subnormal floats, which are slow.


class SkipMLPHash(MLPHash):
    """An `MLPHash` whose last layer reads the centered vector, followed by one ReLU layer."""

    def compute_hidden(self, x: Tensor) -> Tensor:
        x = x - self.mean
        return torch.cat([x, torch.addmm(self.biases[0], x, self.weights[0]).relu_()], dim=1)


class SkipMLPLayer(Layer):
    """A network that computes `output_layer(relu(hidden_layer(z))) + skip_connection(z)`.

    The weights of the output layer and the skip connection start at 0, so a subclass sets the
    initial function through the skip connection alone.
    """

    def __init__(
        self,
        inputs: Inputs,
        hidden_unit_count: int,
        output_count: int,
        rng: torch.Generator,
        whitening_regularization: float,
    ) -> None:
        super().__init__(
            inputs,
            [hidden_unit_count, output_count],
            rng,
            whitening_regularization=whitening_regularization,
        )
        self.linear_layers[1].weight.data.zero_()
        self.skip_connection = Linear(len(self.mean), output_count, rng, gain=0)

    def forward(self, z: Tensor) -> Tensor:
        hidden_layer, output_layer = self.linear_layers
        return output_layer(hidden_layer(z).relu_()) + self.skip_connection(z)

    def to_model(self) -> SkipMLPHash:
        model = SkipMLPHash(**vars(super().to_model()))
        hidden_weight, output_weight = model.weights
        hidden_bias, output_bias = model.biases
        skip_weight = self.whitening @ self.skip_connection.weight.detach()
        return replace(
            model,
            weights=[hidden_weight, torch.cat([skip_weight, output_weight])],
            biases=[hidden_bias, output_bias + self.skip_connection.bias.detach()],
        )


class StudentLayer(SkipMLPLayer):
    """A regression of the baseline's logits on the vectors, which starts at `mean_logits`."""

    def __init__(self, inputs: Inputs, mean_logits: Tensor, rng: torch.Generator) -> None:
        super().__init__(
            inputs,
            hidden_unit_count=STUDENT_HIDDEN_UNIT_COUNT,
            output_count=len(mean_logits),
            rng=rng,
            whitening_regularization=PARTIAL_WHITENING,
        )
        self.skip_connection.bias.data = mean_logits.clone()

    def loss(self, z: Tensor, row_indices: Tensor) -> Tensor:
        # Fit the logits: probabilities that are saturated on the training rows are uninformative.
        return (self(z) - _gather_baseline_logits(self.inputs, row_indices)).square().mean()

    def score(self, val_vectors: Tensor) -> float:
        return self.compute_negative_validation_loss(val_vectors)


def fit_logit_model(
    inputs: Inputs, pca: PCAModel, x: Tensor, train_indices: Tensor, rng: torch.Generator
) -> tuple[MLPHash | None, Tensor, Tensor]:
    """Approximate the baseline's logits by a linear map or, if that is inaccurate, by a student.

    An encoder's logits are linear in its embedding; those of user-supplied predictions rarely are.

    Parameters
    ----------
    inputs : Inputs
        The data, with at least one target.
    pca : PCAModel
        The principal components of the training vectors.
    x : Tensor of shape (row_count, dimension)
        `inputs.train[train_indices]`, followed by validation vectors.
    train_indices : Tensor
        The indices of the rows that the linear map is fitted on.
    rng : torch.Generator
        The generator for the student's training.

    Returns
    -------
    student : MLPHash or None
        None if the linear map suffices.
    logit_weights : Tensor of shape (input_count, logit_count)
        Maps the result of `compute_quantizer_inputs` to the logits, up to an additive constant.
    logits : Tensor of shape (row_count, logit_count)
        The approximate logits of `x`, for all targets.
    """
    train_row_count = len(train_indices)
    baseline_logits = _gather_baseline_logits(inputs, train_indices)
    mean_logits = baseline_logits.mean(dim=0)
    whitening = pca.compute_whitening(LINEAR_FIT_WHITENING_REGULARIZATION)
    z = pca.project(x, whitening)
    z -= z[:train_row_count].mean(dim=0)
    weights = solve_ridge(z[:train_row_count], baseline_logits - mean_logits)
    linear_logits = z @ weights + mean_logits
    residual_variance = (linear_logits[:train_row_count] - baseline_logits).var(dim=0).sum()
    if residual_variance <= MAX_UNEXPLAINED_VARIANCE_FRACTION * baseline_logits.var(dim=0).sum():
        return None, whitening @ weights, linear_logits

    early_stopping = EarlyStopping(MAX_STUDENT_EPOCH_COUNT, STUDENT_PATIENCE_EPOCH_COUNT)
    layer = StudentLayer(inputs, mean_logits, rng)
    student = train_layer(layer, early_stopping, STUDENT_LEARNING_RATE)
    # The student's logits are the last columns of the quantizer's inputs; select them.
    dimension = x.shape[1]
    logit_weights = torch.eye(dimension + len(mean_logits))[:, dimension:]
    return student, logit_weights, student.compute_scores(x)


def _gather_baseline_logits(inputs: Inputs, row_selector: RowSelector) -> Tensor:
    """Return the logits of all targets for the selected rows, as (row_count, logit_count)."""
    logits_by_target = []
    for target in inputs.targets:
        logits = inputs.logits[target.name][row_selector]
        if logits.shape[1] > 1:
            # Softmax is invariant to a common offset of the logits, so remove it.
            logits = logits - logits.mean(dim=1, keepdim=True)
        logits_by_target.append(logits)
    return torch.cat(logits_by_target, dim=1)


class NeighborDistillationLayer(SkipMLPLayer):
    """A nested code whose Hamming distances rank the rows of a batch as Euclidean distances do.

    For each query row, the target distribution over the other rows is a softmax of the negative
    Euclidean distances. The predicted distribution is a softmax of the inner products of the soft
    bits, tanh(outputs). Training minimizes their cross-entropy for prefixes of 16, 32, ... bits.
    """

    soft_bit_function = "tanh"

    def __init__(
        self, inputs: Inputs, hidden_unit_count: int, bit_count: int, rng: torch.Generator
    ) -> None:
        super().__init__(inputs, hidden_unit_count, bit_count, rng, NO_WHITENING)
        self.prefix_bit_counts = _list_doubling_bit_counts(MIN_TRAINED_PREFIX_BIT_COUNT, bit_count)
        # Start from ITQ. Each shorter prefix overwrites the first columns of the longer one.
        for length in reversed(_list_doubling_bit_counts(MIN_ITQ_PREFIX_BIT_COUNT, bit_count)):
            itq_weights = self.fit_itq_weights(length)
            self.skip_connection.weight.data[:, :length] = INITIAL_OUTPUT_STD * itq_weights

    def get_batch_size(self, row_count: int) -> int:
        return NEIGHBOR_BATCH_SIZE

    def loss(self, z: Tensor, row_indices: Tensor) -> Tensor:
        z = z + MIX_COEFFICIENT * z[torch.randperm(len(z), generator=self.rng)]
        target_probabilities = _compute_neighbor_probabilities(z.detach())
        with autocast_bfloat16(z):
            outputs = self(z)
        soft_bits = outputs.float().tanh()

        # Each prefix length uses a different chunk of the rows as queries, against the full batch.
        query_chunks = soft_bits.tensor_split(len(self.prefix_bit_counts))
        logit_chunks = []
        for length, queries in zip(self.prefix_bit_counts, query_chunks, strict=True):
            temperature = HAMMING_TEMPERATURE_FACTOR * length**0.5
            logit_chunks.append(queries[:, :length] / temperature @ soft_bits[:, :length].T)
        logits = torch.cat(logit_chunks)  # (batch_size, batch_size)

        # This surrogate has the gradient of the cross-entropy, at half the cost.
        probabilities = logits.detach().clone().fill_diagonal_(-SELF_DISTANCE).softmax(dim=1)
        return probabilities.sub_(target_probabilities).flatten() @ logits.flatten() / len(z)

    def score(self, val_vectors: Tensor) -> float:
        return self.compute_validation_recall(self.prefix_bit_counts[:-1])


def _compute_neighbor_probabilities(z: Tensor) -> Tensor:
    """Return, for each row of `z`, the softmax of its negative distances to the other rows."""
    distances = compute_squared_distances(z).clamp_(min=0).sqrt_().fill_diagonal_(SELF_DISTANCE)
    min_distances = distances.amin(dim=1, keepdim=True)
    temperature = EUCLIDEAN_TEMPERATURE_FACTOR * min_distances.mean().clamp(min=1e-6)
    logits = distances.sub_(min_distances).div_(-temperature)
    return logits.clamp_(min=MIN_SOFTMAX_LOGIT).softmax(dim=1)


def _list_doubling_bit_counts(first_length: int, max_length: int) -> list[int]:
    """Return the doublings of `first_length` that are below `max_length`, then `max_length`."""
    lengths = []
    length = first_length
    while length < max_length:
        lengths.append(length)
        length *= 2
    return [*lengths, max_length]
