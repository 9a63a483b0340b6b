"""Select the numeric columns and the column pairs (feature crosses) that get embedding tables.

A network learns a sharp interaction, such as month by day, only after it has overfitted other
features, so such a pair needs a table. A table for a continuous measurement only overfits.

The selection fits a fast additive model to the training rows. A candidate partitions the rows into
groups, and is selected if a log Bayes factor shows that the groups explain the model's residuals.
"""

from dataclasses import replace
from itertools import combinations

import numpy as np
from torch import Tensor

from binexp.core.jit import compile_kernel
from binexp.core.outcomes import Outcome
from binexp.data.dataset import MISSING_KEY, Dataset
from binexp.data.preprocessing import Preprocessor
from binexp.encoders.tables import MAX_LEVEL_COUNT, Discretizer
from binexp.nn.layers import find_labeled_rows

# The additive model.
MAX_LABELED_ROW_COUNT = 1 << 18
MAX_CLASS_COUNT = 8  # Only the most frequent classes of a target are modeled.
EFFECT_RIDGE_PENALTY = 10.0
MAX_NEWTON_STEP = 1.0  # An unclipped step overshoots on rare classes.
BACKFITTING_PASS_COUNT = 3
MAIN_EFFECT_BIN_COUNT = 16
PRIOR_PRECISIONS = (1.0, 4.0, 16.0, 64.0, 256.0)  # Inverse prior variances of a group's effect.

# Thresholds on the log Bayes factor. Without an effect, it exceeds t with probability < exp(-t).
MIN_TABLE_LOG_BAYES_FACTOR = 5
MIN_CROSS_LOG_BAYES_FACTOR = 10

MAX_CROSS_COLUMN_COUNT = 48
MAX_CROSS_CANDIDATE_COUNT = 24  # Only the best pairs of each round enter the next round.
# A numeric column is discrete, and is crossed by value instead of by quantile bin, if it has few
# tokens and its vocabulary covers nearly all rows.
MAX_DISCRETE_TOKEN_COUNT = 32
MIN_DISCRETE_COVERAGE = 0.95

# An integer column is an id unless the autocorrelation of its residuals reaches this z-score.
MIN_ORDINAL_Z_SCORE = 3.0
MIN_ID_VALUE_COUNT = 16  # With fewer values, even a monotone effect may not reach that z-score.


class AdditiveModel:
    """A generalized additive model of the targets, fitted one set of group effects at a time.

    It has an output for each numeric target, and a one-versus-rest output for each class. Its
    arrays have shape (output_count, row_count). `gradients` and `hessians` are the first and the
    negated second derivatives of the log likelihood with respect to `logits`. An argument
    `group_ids` assigns each row to a group, numbered from 0.
    """

    def __init__(self, targets: list[Outcome], row_slice: slice) -> None:
        outputs = []
        for target in targets:
            output_indices = target.compute_mean(row_slice).argsort(descending=True, stable=True)
            outputs += [(target, int(index)) for index in output_indices[:MAX_CLASS_COUNT]]
        self.y_true = np.stack([_get_y_true(target, index, row_slice) for target, index in outputs])
        self.weights = np.stack([target.weights[row_slice].numpy() for target, _ in outputs])
        mean_weights = np.array([weights[weights > 0].mean() for weights in self.weights])
        self.weights /= mean_weights[:, None]
        self.is_class = np.array([bool(target.classes) for target, _ in outputs])

        row_count = self.y_true.shape[1]
        base_rates = np.average(self.y_true, axis=1, weights=self.weights).clip(1e-6, 1 - 1e-6)
        intercepts = np.where(self.is_class, np.log(base_rates / (1 - base_rates)), 0)
        self.logits = np.repeat(intercepts[:, None], row_count, axis=1).astype(np.float32)
        self.gradients = np.zeros_like(self.logits)
        self.hessians = np.zeros_like(self.logits)
        self._dispersions: np.ndarray | None = None  # Cached until the logits change.
        # With zero gradients the step is 0, so this call only computes the derivatives.
        self.fit_group_effects(np.zeros(row_count, dtype=np.int32))

    def fit_group_effects(
        self, group_ids: np.ndarray, effects: np.ndarray | None = None
    ) -> np.ndarray:
        """Take one Newton step on an effect for each group, and return the accumulated effects.

        To take another step on the same groups, pass the result as `effects`.
        """
        gradients, hessians = self._sum_derivatives(group_ids)
        if effects is None:
            effects = np.zeros_like(gradients)
        steps = (gradients - EFFECT_RIDGE_PENALTY * effects) / (hessians + EFFECT_RIDGE_PENALTY)
        steps = steps.clip(-MAX_NEWTON_STEP, MAX_NEWTON_STEP)
        self.logits += steps.astype(np.float32).take(group_ids, axis=1)
        is_class = self.is_class[:, None]
        predictions = np.where(is_class, 0.5 + np.tanh(self.logits / 2) / 2, self.logits)
        self.gradients = self.weights * (self.y_true - predictions)
        self.hessians = self.weights * np.where(is_class, predictions - predictions**2, 1)
        self._dispersions = None
        return effects + steps

    def compute_log_bayes_factor(self, group_ids: np.ndarray) -> float:
        """Return the log Bayes factor of normally distributed group effects against no effects.

        The result is the maximum over `PRIOR_PRECISIONS`.
        """
        if self._dispersions is None:
            # A numeric target's noise variance is unknown, and row weights change that of a class.
            variances = np.square(self.gradients).sum(axis=1) / (self.hessians.sum(axis=1) + 1e-9)
            self._dispersions = np.maximum(variances, np.where(self.is_class, 1, 1e-6))[:, None]
        gradients, hessians = self._sum_derivatives(group_ids)
        is_nonempty = hessians > 0
        gradients = (gradients / self._dispersions)[is_nonempty]
        hessians = (hessians / self._dispersions)[is_nonempty]
        precisions = np.array(PRIOR_PRECISIONS)[:, None]
        group_terms = gradients**2 / (hessians + precisions) - np.log1p(hessians / precisions)
        return float(group_terms.sum(axis=1).max() / 2)

    def compute_autocorrelation_score(self, keys: np.ndarray) -> float:
        """Return the largest z-score for correlated residuals of neighboring values of `keys`.

        Windows of several sizes detect both local smoothness and a weak trend over rare values.
        """
        values, group_ids = np.unique(keys, return_inverse=True)
        sums = self._sum_derivatives(group_ids.astype(np.int32))
        gradients, hessians = sums[:, :, values != MISSING_KEY]
        means = gradients.sum(axis=1, keepdims=True) / (hessians.sum(axis=1, keepdims=True) + 1e-9)
        residuals = (gradients - means * hessians) / np.sqrt(hessians + EFFECT_RIDGE_PENALTY)
        indices = np.arange(residuals.shape[1])

        def sum_products(terms: np.ndarray, window_size: int) -> float:
            """Sum the products of all pairs of `terms` at most `window_size` indices apart."""
            prefix_sums = terms.cumsum(axis=1) - terms
            window_sums = prefix_sums - prefix_sums[:, (indices - window_size).clip(0)]
            return float((terms * window_sums).sum())

        def compute_z_score(window_size: int) -> float:
            variance = max(sum_products(residuals**2, window_size), 1e-30)
            return sum_products(residuals, window_size) / variance**0.5

        max_window_size = max(len(indices) // 4, 1)
        window_sizes = [4**power for power in range(10) if 4**power <= max_window_size]
        return max(map(compute_z_score, window_sizes))

    def _sum_derivatives(self, group_ids: np.ndarray) -> np.ndarray:
        return _sum_by_group(group_ids, group_ids.max() + 1, self.gradients, self.hessians)


def _get_y_true(target: Outcome, output_index: int, row_slice: slice) -> np.ndarray:
    """Return the labels of one output. For a multiclass target, they indicate one class."""
    values = target.values[row_slice].numpy()
    return (values == output_index).astype(np.float32) if target.output_count > 1 else values


@compile_kernel()
def _sum_by_group(
    group_ids: np.ndarray, group_count: int, gradients: np.ndarray, hessians: np.ndarray
) -> np.ndarray:
    """Return the sums of `gradients` and of `hessians`, of shape (2, output_count, group_count)."""
    sums = np.zeros((2, len(gradients), group_count))
    for output_index in range(len(gradients)):
        for row_index, group_id in enumerate(group_ids):
            sums[0, output_index, group_id] += gradients[output_index, row_index]
            sums[1, output_index, group_id] += hessians[output_index, row_index]
    return sums


def select_features(
    full_preprocessor: Preprocessor, max_cross_count: int, dataset: Dataset
) -> Preprocessor:
    """Return `full_preprocessor` with the selected vocabularies, crosses and id columns.

    `full_preprocessor` must have a vocabulary for every column. A column without a scaler always
    keeps its vocabulary. At most the first `MAX_LABELED_ROW_COUNT` labeled training rows are used.
    """
    labeled_indices = find_labeled_rows(dataset.targets, dataset.get_slice("train"))
    row_slice = slice(int(labeled_indices[:MAX_LABELED_ROW_COUNT][-1]) + 1)
    features = full_preprocessor.transform([column[row_slice] for column in dataset.columns])
    numeric_names = list(full_preprocessor.scalers)
    tokens = _split_columns(features.tokens, list(full_preprocessor.vocabularies))
    quantiles = features.scaled_values / full_preprocessor.bin_count + 0.5
    bins = _split_columns(quantiles.mul(MAIN_EFFECT_BIN_COUNT).int(), numeric_names)

    model = AdditiveModel(dataset.targets, row_slice)
    ranked_names = _fit_main_effects(model, tokens | bins)
    # In these numeric columns, individual values have effects that their bins do not explain.
    embedded_names = [
        name
        for name in numeric_names
        if model.compute_log_bayes_factor(tokens[name]) > MIN_TABLE_LOG_BAYES_FACTOR
    ]
    for name in embedded_names:
        model.fit_group_effects(tokens[name])

    discrete_names = [
        name
        for name in numeric_names
        if full_preprocessor.token_counts[name] <= MAX_DISCRETE_TOKEN_COUNT
        and tokens[name].astype(bool).mean() > MIN_DISCRETE_COVERAGE
    ]
    binned_names = [name for name in numeric_names if name not in discrete_names]
    crosses = []
    if max_cross_count:
        candidate_names = ranked_names[:MAX_CROSS_COLUMN_COUNT]
        discretizer = Discretizer(full_preprocessor, candidate_names, binned_names)
        levels = _split_columns(discretizer(features), discretizer.column_names)
        crosses = _select_crosses(model, levels, max_cross_count)

    crossed_names = {name for pair in crosses for name in pair}
    selected_names = {*embedded_names, *crossed_names.intersection(discrete_names)}
    if len(labeled_indices) > MAX_LABELED_ROW_COUNT:
        # An id whose values are too rare to detect in this sample may matter in the full dataset.
        selected_names |= {
            column.name for column in dataset.columns if column.is_integer_valued(row_slice)
        }
    vocabularies = {
        name: vocabulary
        for name, vocabulary in full_preprocessor.vocabularies.items()
        if name in selected_names or name not in full_preprocessor.scalers
    }
    return replace(
        full_preprocessor,
        vocabularies=vocabularies,
        crosses=crosses,
        binned_columns=[name for name in binned_names if name in crossed_names],
        id_columns=_find_id_columns(embedded_names, dataset, row_slice),
    )


def _split_columns(matrix: Tensor, column_names: list[str]) -> dict[str, np.ndarray]:
    """Return each column of `matrix` as a contiguous array, by name."""
    return dict(zip(column_names, matrix.T.contiguous().numpy(), strict=True))


def _fit_main_effects(model: AdditiveModel, group_ids: dict[str, np.ndarray]) -> list[str]:
    """Backfit the effects of each column, and return the names by decreasing log Bayes factor."""
    names = sorted(group_ids, key=lambda name: -model.compute_log_bayes_factor(group_ids[name]))
    effects: dict[str, np.ndarray] = {}
    for _ in range(BACKFITTING_PASS_COUNT):
        for name in names:
            effects[name] = model.fit_group_effects(group_ids[name], effects.get(name))
    return names


def _select_crosses(
    model: AdditiveModel, levels: dict[str, np.ndarray], max_cross_count: int
) -> list[list[str]]:
    """Select pairs of columns greedily, so that each must improve on the earlier pairs."""

    def compute_group_ids(pair: tuple[str, str]) -> np.ndarray:
        return levels[pair[0]] * MAX_LEVEL_COUNT + levels[pair[1]]

    crosses: list[list[str]] = []
    candidates = list(combinations(levels, 2))
    while len(crosses) < max_cross_count:
        scores = {
            pair: model.compute_log_bayes_factor(compute_group_ids(pair)) for pair in candidates
        }
        candidates = [pair for pair in candidates if scores[pair] > MIN_CROSS_LOG_BAYES_FACTOR]
        if not candidates:
            break
        candidates.sort(key=scores.__getitem__, reverse=True)
        best_pair, *candidates = candidates[:MAX_CROSS_CANDIDATE_COUNT]
        crosses.append(list(best_pair))
        group_ids = compute_group_ids(best_pair)
        effects = model.fit_group_effects(group_ids)
        model.fit_group_effects(group_ids, effects)
    return crosses


def _find_id_columns(column_names: list[str], dataset: Dataset, row_slice: slice) -> list[str]:
    """Return the integer columns among `column_names` whose order is unrelated to the labels."""
    candidates = {
        column.name: column.keys[row_slice]
        for column in dataset.columns
        if column.name in column_names
        and column.is_integer_valued(row_slice)
        and len(np.unique(column.keys[row_slice])) >= MIN_ID_VALUE_COUNT
    }
    if not candidates:
        return []
    model = AdditiveModel(dataset.targets, row_slice)
    return [
        name
        for name, keys in candidates.items()
        if model.compute_autocorrelation_score(keys) < MIN_ORDINAL_Z_SCORE
    ]
