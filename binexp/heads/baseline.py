"""The baseline stage: the predictions that codes are compared with and heads are distilled from."""

from functools import cache, partial

from torch import Tensor

from binexp.core.linalg import PCAModel, fit_pca
from binexp.core.outcomes import Outcome
from binexp.data.dataset import Dataset
from binexp.encoders.embedding import Embedding
from binexp.heads.base import BaselinePredictions, HeadFit, MLPWarmStart, OutcomeResults
from binexp.heads.design import MAX_WARM_START_ROW_COUNT
from binexp.heads.training import (
    PARTIAL_WHITENING_REGULARIZATION,
    WHITENING_REGULARIZATIONS,
    fit_vector_heads,
)
from binexp.metrics.prediction import BrierSkillScorer, OutcomeEvaluator
from binexp.nn.calibration import PlattScaling, fit_intercept_shift
from binexp.options import HeadOptions

LINEAR_HEAD_CONFIGS = [HeadOptions(l2=l2, hidden=0) for l2 in (0, 1e-4, 1e-3, 1e-2, 1e-1)]
MLP_HEAD_CONFIG = HeadOptions(hidden=128, patience=5)
# A hidden layer makes the head of every code several times slower, so on the validation split the
# MLP must beat the linear head by both of these margins.
MIN_MLP_Z_SCORE = 1.0  # In standard errors: the one-standard-error rule.
MIN_MLP_RELATIVE_GAIN = 0.002  # As a fraction of the linear head's BSS.
MAX_PLATT_SCALING_ROW_COUNT = 262_144


def fit_baseline(seed: int, dataset: Dataset, embedding: Embedding) -> BaselinePredictions:
    """Return each outcome's baseline predictions, teacher logits and head architecture.

    The predictions are the user's if supplied, else the encoder's if it was trained on the
    outcome, else those of the best head on `embedding`.
    """
    vectors = embedding.vectors

    @cache
    def fit_split_pca(split: str) -> PCAModel:
        return fit_pca(vectors[dataset.get_slice(split)])

    baseline = BaselinePredictions(fits={}, calibrated_logits={}, warm_starts={})
    for outcome in dataset.outcomes:
        name = outcome.name
        # A target's baseline is an input of the binarizer, so it must not use holdout labels.
        split = "train" if outcome.role == "target" else dataset.head_split
        if name in dataset.user_predictions:
            logits = outcome.link(dataset.user_predictions[name]).float()
            baseline.fits[name] = HeadFit(logits)
            baseline.calibrated_logits[name] = _calibrate_logits(
                outcome, logits, dataset.get_slice(split)
            )
        elif embedding.encoder and name in embedding.logits:
            encoder = embedding.encoder
            baseline.fits[name] = HeadFit(embedding.logits[name], encoder.curve, encoder.best_epoch)
            if embedding.has_linear_logits:
                continue
        if name in baseline.fits:
            # The capacity of this baseline is unknown, so select a head by distilling it.
            outcome = baseline.attach_teacher(outcome, dataset)
        fit = _fit_best_head(seed, vectors, fit_split_pca(split), outcome, dataset, split)
        baseline.fits.setdefault(name, fit)
        assert fit.head is not None
        if len(fit.head.weights) > 1:
            sample = vectors[dataset.get_slice(dataset.head_split)][:MAX_WARM_START_ROW_COUNT]
            baseline.warm_starts[name] = MLPWarmStart.from_head(fit.head, sample)
    return baseline


def _fit_best_head(
    seed: int, vectors: Tensor, pca: PCAModel, outcome: Outcome, dataset: Dataset, split: str
) -> HeadFit:
    """Return the best linear head, unless an MLP has a significantly lower validation error."""
    val_slice = dataset.get_slice("val")
    scorer = BrierSkillScorer(outcome, val_slice)

    def compute_errors(fit: HeadFit) -> Tensor:
        return scorer.compute_errors(outcome.inverse_link(fit.logits[val_slice]))

    fit_configs = partial(
        fit_vector_heads,
        seed=seed,
        vectors=vectors,
        pca=pca,
        outcome=outcome,
        dataset=dataset,
        split=split,
    )
    linear_fits = (
        fit
        for regularization in WHITENING_REGULARIZATIONS
        for fit in fit_configs(LINEAR_HEAD_CONFIGS, regularization=regularization)
    )
    linear_fit = min(linear_fits, key=lambda fit: float(compute_errors(fit).sum()))
    (mlp_fit,) = fit_configs([MLP_HEAD_CONFIG], regularization=PARTIAL_WHITENING_REGULARIZATION)

    linear_errors = compute_errors(linear_fit)
    gains = linear_errors - compute_errors(mlp_fit)
    standard_error = gains.std(correction=0) / len(gains) ** 0.5
    min_gain = MIN_MLP_RELATIVE_GAIN * (scorer.reference_errors - linear_errors).mean()
    if gains.mean() > max(MIN_MLP_Z_SCORE * standard_error, min_gain):
        return mlp_fit
    return linear_fit


def _calibrate_logits(outcome: Outcome, logits: Tensor, train_slice: slice) -> Tensor:
    """Apply Platt scaling to the user's `logits`, fitted on the labels of `train_slice`.

    The slope is at most 1, because a model that memorized those rows would inflate it.
    """
    sample_slice = slice(min(train_slice.stop, MAX_PLATT_SCALING_ROW_COUNT))
    centered_logits = logits - logits[sample_slice].mean(dim=0)
    scaling = PlattScaling(outcome, has_bias=True)
    scaling.fit(centered_logits[sample_slice], sample_slice)
    scaling.coefficients[0].clamp_(max=1)
    scaled_logits = scaling(centered_logits)
    return scaled_logits + fit_intercept_shift(outcome, scaled_logits, train_slice)


def score_baseline(dataset: Dataset, baseline: BaselinePredictions) -> list[OutcomeResults]:
    """Return the results of the baseline run, in a one-element list like that of `score_heads`."""
    results: OutcomeResults = {}
    for outcome in dataset.outcomes:
        fit = baseline.fits[outcome.name]
        predictions = dataset.user_predictions.get(outcome.name)
        if predictions is None:
            predictions = outcome.inverse_link(fit.logits)
        evaluator = OutcomeEvaluator(outcome, dataset)
        results[outcome.name] = fit.to_result(evaluator(predictions))
    return [results]
