"""Diagnostics of a code: the cost of rounding its soft bits, and the variance that it explains."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from binexp.binarizers.trainable import MLPHash, compute_level_of_bin
from binexp.codes.packed import Codes
from binexp.core.device import to_cpu, to_device, use_current_device
from binexp.core.linalg import fit_pca, map_chunks
from binexp.data.dataset import Dataset
from binexp.encoders.embedding import Embedding
from binexp.heads.base import BaselinePredictions, Head
from binexp.heads.design import make_code_design, make_float_design, make_row_blocks
from binexp.heads.linear import solve_least_squares
from binexp.heads.training import (
    FULL_WHITENING_REGULARIZATION,
    fit_outcome_heads,
    make_design_trainer,
)
from binexp.metrics.diagnostics import MetricSet
from binexp.metrics.prediction import OutcomeEvaluator
from binexp.nn.layers import make_generator
from binexp.options import HeadOptions
from binexp.utils.arithmetic import ceil_div

# The decoder is the least-squares map from codes to vectors that measures the explained variance.
MAX_DECODER_TRAIN_ROW_COUNT = 16_384
MAX_DECODER_VAL_ROW_COUNT = 4_096
MIN_ROWS_PER_DIMENSION = 4  # With fewer rows, the whitening and the decoder both overfit.
DECODER_STEP_COUNT = 6
# A random subspace of this dimension estimates the explained variance to about 0.01, whatever the
# embedding's dimension.
MAX_SUBSPACE_DIMENSION = 32


def score_soft_code(
    head_options: HeadOptions,
    seed: int,
    dataset: Dataset,
    binarizer_model: MLPHash,
    codes: Codes,
    embedding: Embedding,
    baseline: BaselinePredictions,
) -> MetricSet:
    """Fit a head to the first target on the soft bits, and score it on soft and on hard bits."""
    soft_codes = map_chunks(binarizer_model.compute_soft_code, embedding.vectors)
    level_of_bin = compute_level_of_bin(soft_codes[dataset.get_slice("val")], codes.cell_bits)
    metrics = {"level_of_bin": level_of_bin}
    curves = {"level_by_epoch": binarizer_model.level_of_bin_curve}
    if not dataset.outcomes:
        return MetricSet(metrics, curves)

    # Center the soft bits. Unsaturated bits have a small variance, so their mean would otherwise
    # determine the step size.
    bit_means = soft_codes[dataset.get_slice("train")].mean(dim=0)
    design = make_float_design(soft_codes.sub_(bit_means), dataset, dataset.head_split)
    trainer = make_design_trainer(seed, dataset, design)
    target = dataset.outcomes[0]
    (fit,) = fit_outcome_heads([head_options], trainer, target, dataset, baseline)
    assert fit.head is not None
    rounded_logits = _compute_code_logits(fit.head.compose_affine(bit_means), codes, dataset)

    evaluator = OutcomeEvaluator(target, dataset)
    for metric_name, logits in (("soft_bss", fit.logits), ("rounded_bss", rounded_logits)):
        scores = evaluator(target.inverse_link(logits))
        for split, split_metrics in scores.metrics.items():
            metrics[f"{split}_{metric_name}"] = split_metrics["bss"]
    return MetricSet(metrics, curves)


def _compute_code_logits(head: Head, codes: Codes, dataset: Dataset) -> Tensor:
    """Apply `head`, which was trained on soft bits, to the hard bits of `codes`."""
    design = make_code_design(codes, dataset)
    padding_count = design.column_count - len(head.weights[0])
    padded_weights = pad(head.weights[0], (0, 0, 0, padding_count))
    device_head = to_device(Head([padded_weights, *head.weights[1:]], head.biases))
    block_logits = [device_head.compute_logits(operator) for operator in design.iterate_operators()]
    return to_cpu(torch.cat(block_logits))


def measure_explained_variance(dataset: Dataset, codes: Codes, embedding: Embedding) -> MetricSet:
    """Return the validation R² of a least-squares map from `codes` to the whitened `embedding`.

    The metric is None if there are too few training rows or the validation vectors are constant.
    """
    train_row_count = min(dataset.count_rows("train"), MAX_DECODER_TRAIN_ROW_COUNT)
    if train_row_count < MIN_ROWS_PER_DIMENSION * embedding.vectors.shape[1]:
        return MetricSet({"explained_variance": None})
    train_slice = slice(0, train_row_count)
    val_slice = dataset.get_slice("val")
    val_stride = ceil_div(val_slice.stop - val_slice.start, MAX_DECODER_VAL_ROW_COUNT)
    sample_slice = slice(val_slice.start, val_slice.stop, val_stride)

    pca = fit_pca(embedding.vectors[train_slice])
    whitening = pca.compute_whitening(FULL_WHITENING_REGULARIZATION)
    rng = make_generator("directions", 0)
    directions = torch.randn(len(whitening), MAX_SUBSPACE_DIMENSION, generator=rng)
    projection = whitening @ torch.linalg.qr(directions).Q
    expected = pca.project(embedding.vectors[sample_slice], projection)
    total_sum_of_squares = float((expected - expected.mean(dim=0)).square().sum())
    if not total_sum_of_squares:
        return MetricSet({"explained_variance": None})

    if codes.is_float:
        actual = pca.project(codes[sample_slice].to_floats(), projection)
    else:
        targets = pca.project(embedding.vectors[train_slice], projection)
        with use_current_device():
            blocks = make_row_blocks(lambda row_slice: codes[row_slice].to_operator(), train_slice)
            decoder = solve_least_squares(blocks, to_device(targets), DECODER_STEP_COUNT)
            actual = to_cpu(decoder.compute_logits(codes[sample_slice].to_operator()))
    unexplained_fraction = float((actual - expected).square().sum()) / total_sum_of_squares
    return MetricSet({"explained_variance": max(1 - unexplained_fraction, 0.0)})
