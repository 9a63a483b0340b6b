"""A scikit-learn transformer that wraps any binarizer."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from binexp.binarizers import BINARIZERS, make_binarizer
from binexp.binarizers.trainable import check_encoder_not_required
from binexp.core.device import use_torch_defaults
from binexp.data.loading import make_vector_dataset
from binexp.encoders.embedding import make_user_embedding
from binexp.exceptions import InputError
from binexp.fields import build_options
from binexp.heads.baseline import fit_baseline
from binexp.options import CodeOptions
from binexp.stages.binarization import fit_binarizer
from binexp.sweep.grid import make_grid
from binexp.sweep.resources import limit_spin_wait


class BinaryCoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A transformer that fits a binarizer to vectors and encodes them, without a ledger.

    `fit` holds out a tenth of the rows for early stopping.

    Parameters
    ----------
    method
        The binarizer's name, as listed by `binexp methods`.
    hashes
        The code length in bits, or None for the method's default.
    seed
        The random seed.
    options
        The method's options, without a prefix and with one value each, such as `{"steps": 20}`.
    packed
        Whether `transform` returns packed bytes, like `Bundle.encode`, instead of 0/1 columns.
    """

    def __init__(
        self,
        method: str = "lsh",
        hashes: int | None = None,
        *,
        seed: int = 0,
        options: Mapping[str, Any] | None = None,
        packed: bool = False,
    ) -> None:
        self.method = method
        self.hashes = hashes
        self.seed = seed
        self.options = options
        self.packed = packed

    @use_torch_defaults()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the binarizer to `X`, of shape (row_count, dimension).

        `y`, of shape (row_count,), holds the labels for methods that use them.
        """
        x = validate_data(self, X, dtype=np.float32)
        values = self._parse_parameters()
        seed = build_options(CodeOptions, values).seed
        method = make_binarizer(self.method, values, x.shape[1])
        check_encoder_not_required(method, self.method)
        if method.needs_labels and y is None:
            raise InputError(f"{self.method} requires y to be passed, but the target y is None")
        labels = np.asarray(y) if method.reads_labels and y is not None else None
        with limit_spin_wait(torch.get_num_threads()):
            dataset = make_vector_dataset(x, labels)
            embedding = make_user_embedding(dataset)
            baseline = fit_baseline(seed, dataset, embedding)
            self.binarizer_model_ = fit_binarizer(method, seed, dataset, embedding, baseline)
        self._n_features_out = self._encode(x[:1]).shape[1]
        return self

    @use_torch_defaults()
    def transform(self, X: Any) -> np.ndarray:
        """Encode `X`, of shape (row_count, dimension), as bits, one-hot cells or packed bytes."""
        check_is_fitted(self)
        return self._encode(validate_data(self, X, dtype=np.float32, reset=False))

    def _parse_parameters(self) -> dict[str, Any]:
        method_options = {
            f"{self.method}.{name}": value for name, value in (self.options or {}).items()
        }
        grid = make_grid(method_options | {"hashes": self.hashes, "seed": self.seed})
        for name, values in grid.items():
            if len(values) > 1:
                raise InputError(f"{name} takes one value, not {values}; use GridSearchCV")
        return {name: values[0] for name, values in grid.items()}

    def _encode(self, x: np.ndarray) -> np.ndarray:
        codes = self.binarizer_model_.encode(
            torch.from_numpy(np.require(x, requirements=["C", "W"]))
        )
        return codes.to_bytes() if self.packed else codes.to_head_inputs()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        with suppress(KeyError, InputError):  # `fit` reports invalid parameters
            values = self._parse_parameters()
            method = build_options(BINARIZERS[self.method], values, f"{self.method}.", hashes=1)
            tags.target_tags.required = method.needs_labels
        return tags
