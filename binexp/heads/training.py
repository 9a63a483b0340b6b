"""The head stage: predict every outcome from a code, and score the predictions.

The baseline and the `float` control train the same heads on whitened vectors.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from binexp.codes.packed import Codes
from binexp.core.device import to_cpu, to_device, use_current_device
from binexp.core.linalg import PCAModel, fit_pca, map_chunks
from binexp.core.outcomes import Outcome
from binexp.data.dataset import Dataset
from binexp.exceptions import DivergenceError, describe_error
from binexp.heads.base import BaselinePredictions, HeadFit, MLPWarmStart, OutcomeResults
from binexp.heads.design import DesignMatrix, make_code_design, make_float_design
from binexp.heads.linear import fit_linear_heads
from binexp.heads.mlp import fit_mlp_heads
from binexp.metrics.prediction import OutcomeEvaluator
from binexp.nn.calibration import fit_intercept_shift
from binexp.options import HeadOptions

# Whitening regularizers, relative to the largest variance. Least squares and penalized linear heads
# can use the lowest-variance direction. A randomly initialized hidden layer overfits if that
# direction is amplified.
FULL_WHITENING_REGULARIZATION = 1e-6
PARTIAL_WHITENING_REGULARIZATION = 1.0
# The candidates for a head that is trained on labels; the validation score selects one.
WHITENING_REGULARIZATIONS = [FULL_WHITENING_REGULARIZATION, 1e-2, PARTIAL_WHITENING_REGULARIZATION]

# Maps (configs, outcome, warm_start) to a fit for each config, on fixed head inputs.
HeadTrainer = Callable[[list[HeadOptions], Outcome, MLPWarmStart | None], list[HeadFit]]


def score_heads(
    configs: list[HeadOptions],
    seed: int,
    dataset: Dataset,
    codes: Codes,
    baseline: BaselinePredictions,
) -> list[OutcomeResults | str]:
    """Return for each of `configs` its results or, if the head diverged, the error message."""
    head_results: list[OutcomeResults] = [{} for _ in configs]
    try:
        for outcome, fits in fit_heads(configs, seed, dataset, codes, baseline):
            evaluator = OutcomeEvaluator(outcome, dataset)
            for results, fit in zip(head_results, fits, strict=True):
                predictions = outcome.inverse_link(fit.logits.contiguous())
                results[outcome.name] = fit.to_result(evaluator(predictions))
    except DivergenceError as error:
        if len(configs) == 1:
            return [describe_error(error)]
        # Retrain the heads separately, so that only those that diverge fail.
        return [score_heads([config], seed, dataset, codes, baseline)[0] for config in configs]
    return [*head_results]


def fit_heads(
    configs: list[HeadOptions],
    seed: int,
    dataset: Dataset,
    codes: Codes,
    baseline: BaselinePredictions,
) -> Iterator[tuple[Outcome, list[HeadFit]]]:
    """Yield each outcome with a fit for each config. All have the same `teacher` and `hidden`."""
    if not dataset.outcomes:
        return
    if codes.is_float:
        trainer = _make_float_trainer(seed, dataset, codes)
    else:
        trainer = make_design_trainer(seed, dataset, make_code_design(codes, dataset))
    for outcome in dataset.outcomes:
        yield outcome, fit_outcome_heads(configs, trainer, outcome, dataset, baseline)


def fit_outcome_heads(
    configs: list[HeadOptions],
    trainer: HeadTrainer,
    outcome: Outcome,
    dataset: Dataset,
    baseline: BaselinePredictions,
) -> list[HeadFit]:
    """Resolve `teacher` and `hidden` of `configs` for `outcome`, then train with `trainer`.

    `hidden=None` means the baseline's number of hidden units. Only a distilled head with that
    number of units is initialized from the baseline.
    """
    warm_start = baseline.warm_starts.get(outcome.name)
    baseline_unit_count = warm_start.unit_count if warm_start else 0
    if configs[0].hidden is None:
        configs = [replace(config, hidden=baseline_unit_count) for config in configs]
    is_distilled = configs[0].teacher == "dense"
    if is_distilled:
        outcome = baseline.attach_teacher(outcome, dataset)
    if not is_distilled or configs[0].hidden != baseline_unit_count:
        warm_start = None
    return trainer(configs, outcome, warm_start)


def make_design_trainer(seed: int, dataset: Dataset, design: DesignMatrix) -> HeadTrainer:
    """Return a trainer of heads that read `design`."""

    def train_heads(
        configs: list[HeadOptions], outcome: Outcome, warm_start: MLPWarmStart | None
    ) -> list[HeadFit]:
        return _fit_design_heads(configs, seed, design, outcome, dataset, warm_start)

    return train_heads


def _make_float_trainer(seed: int, dataset: Dataset, codes: Codes) -> HeadTrainer:
    """Return a trainer of heads that read the float `codes` of the control."""
    vectors = codes.to_floats()
    pca = fit_pca(vectors[dataset.get_slice(dataset.head_split)])

    def train_head(
        config: HeadOptions, outcome: Outcome, warm_start: MLPWarmStart | None
    ) -> HeadFit:
        # An underfitted control would inflate `kept`, so the validation score selects the
        # whitening, unless the head is initialized by least squares.
        is_distilled = outcome.teacher_logits is not None
        if is_distilled and (warm_start or not config.hidden):
            regularizations = [FULL_WHITENING_REGULARIZATION]
        else:
            regularizations = WHITENING_REGULARIZATIONS
        fits = (
            fit_vector_heads(
                [config],
                seed=seed,
                vectors=vectors,
                pca=pca,
                outcome=outcome,
                dataset=dataset,
                split=dataset.head_split,
                regularization=regularization,
                warm_start=warm_start,
            )[0]
            for regularization in regularizations
        )
        return max(fits, key=lambda fit: max(fit.curve))

    def train_heads(
        configs: list[HeadOptions], outcome: Outcome, warm_start: MLPWarmStart | None
    ) -> list[HeadFit]:
        return [train_head(config, outcome, warm_start) for config in configs]

    return train_heads


def fit_vector_heads(
    configs: list[HeadOptions],
    *,
    seed: int,
    vectors: Tensor,
    pca: PCAModel,
    outcome: Outcome,
    dataset: Dataset,
    split: str,
    regularization: float,
    warm_start: MLPWarmStart | None = None,
) -> list[HeadFit]:
    """Train a head for each of `configs` on the rows of `split` in `vectors`, whitened by `pca`.

    All configs have the same `hidden` and `bias`. `regularization` is the whitening regularizer,
    relative to the largest variance. The whitening is composed into each returned head, which
    therefore reads raw vectors.
    """
    # With fewer rows than dimensions, weights outside the rows' span would never be trained.
    transform = pca.compute_whitening(regularization)[:, : dataset.count_rows(split) - 1]
    center = pca.mean
    if not (configs[0].hidden or configs[0].bias):
        # Centering would add an intercept, so whiten the second moment about the origin.
        mean = pca.mean @ transform
        norm = (1 + mean @ mean).sqrt()
        transform = transform - torch.outer(transform @ mean, mean) / (norm * (norm + 1))
        center = torch.zeros_like(center)
    whitened_vectors = map_chunks(lambda chunk: (chunk - center) @ transform, vectors)
    design = replace(make_float_design(whitened_vectors, dataset, split), is_whitened=True)

    def compose_whitening(fit: HeadFit) -> HeadFit:
        assert fit.head is not None
        head = fit.head.compose_affine(center, transform)
        return replace(fit, logits=fit.logits.contiguous(), live_bits=None, head=head)

    fits = _fit_design_heads(configs, seed, design, outcome, dataset, warm_start)
    return [compose_whitening(fit) for fit in fits]


def _fit_design_heads(
    configs: list[HeadOptions],
    seed: int,
    design: DesignMatrix,
    outcome: Outcome,
    dataset: Dataset,
    warm_start: MLPWarmStart | None,
) -> list[HeadFit]:
    """Train and calibrate a head for each of `configs`, which all have the same `hidden`."""
    with use_current_device():
        device_outcome = to_device(outcome)
        if configs[0].hidden:
            device_fits = fit_mlp_heads(
                configs, seed, design, device_outcome, dataset, to_device(warm_start)
            )
        else:
            device_fits = fit_linear_heads(configs, seed, design, device_outcome, dataset)
        fits = [to_cpu(fit) for fit in device_fits]
    return [
        _calibrate_intercept(fit, outcome, design.fit_slice) if config.bias else fit
        for config, fit in zip(configs, fits, strict=True)
    ]


def _calibrate_intercept(fit: HeadFit, outcome: Outcome, row_slice: slice) -> HeadFit:
    """Shift the intercept so that the mean prediction equals the mean target on `row_slice`.

    For a rare event, gradient noise can leave the two 10% apart. `fit.logits` changes in place.
    """
    assert fit.head is not None
    shift = fit_intercept_shift(outcome, fit.logits, row_slice)
    *hidden_biases, intercept = fit.head.biases
    head = replace(fit.head, biases=[*hidden_biases, intercept + shift])
    return replace(fit, logits=fit.logits.add_(shift), head=head)
