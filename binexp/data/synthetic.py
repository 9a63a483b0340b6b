"""Synthetic datasets: a click log with known true probabilities, and rotated digit images.

The order of the random draws determines the data, and with it every recorded score.
"""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from binexp.data.files import find_files
from binexp.data.vectors import read_vectors
from binexp.exceptions import InputError
from binexp.utils.arithmetic import ceil_div
from binexp.utils.hashing import derive_stage_seed


class IdColumn(NamedTuple):
    """A categorical column of the click log."""

    cardinality: int
    effect_std: float  # The standard deviation of each id's effect on each latent factor.


class OutcomeModel(NamedTuple):
    """A logistic model of one binary outcome of the click log."""

    intercept: float
    factor_weights: tuple[float, float, float]


TARGET_COLUMN = "lc120h"
PROBE_COLUMN = "pc48h"
PARAMETER_SEED = 120
LATENT_FACTOR_COUNT = 3
INTERACTION_DIMENSION = 2
PEAK_BYTES_PER_ROW = 400  # Peak memory while the log is converted to a dataset.
USER_EFFECT_STD = 0.25
# The columns, besides "user", that are sampled independently for each row.
SAMPLED_ID_COLUMNS = {
    "offer": IdColumn(4_000, 0.25),
    "publisher": IdColumn(600, 0.25),
    "region": IdColumn(60, 0.15),
    "format": IdColumn(9, 0.2),
    "device": IdColumn(4, 0.15),
}
ADVERTISER_COLUMN = IdColumn(120, 0.2)  # The offer determines the advertiser.
INTERACTING_COLUMNS = (("advertiser", "device"), ("publisher", "format"), ("region", "device"))
OUTCOME_MODELS = {
    TARGET_COLUMN: OutcomeModel(-4.1, (1.3, 0.6, 0.0)),
    PROBE_COLUMN: OutcomeModel(-3.5, (1.3, 0.0, 0.5)),
    "click": OutcomeModel(-3.0, (1.3, 0.0, 0.0)),
}

# No rotation by up to 180 degrees maps one of these digits to itself or to another of them.
ROTATED_DIGIT_CLASSES = (2, 3, 4, 5, 7)
MIN_ROTATED_ROW_COUNT = 10_000  # Images are repeated, with new angles, to reach this count.


def simulate_clicks(
    row_count: int, user_count: int, seed: int
) -> tuple[pa.Table, dict[str, np.ndarray]]:
    """Simulate an advertising log, and return (table, true probabilities by outcome name).

    The features of each impression determine `LATENT_FACTOR_COUNT` latent factors, and the logit
    of each outcome is linear in those factors. The model parameters depend only on
    `PARAMETER_SEED` and `user_count`; `seed` determines the impressions and their labels.
    """
    parameter_rng = np.random.default_rng(PARAMETER_SEED)
    row_rng = np.random.default_rng([PARAMETER_SEED, seed, 1])
    offer_count = SAMPLED_ID_COLUMNS["offer"].cardinality

    id_columns = {"user": IdColumn(user_count, USER_EFFECT_STD)} | SAMPLED_ID_COLUMNS
    ids = {
        name: _sample_zipf_ids(column.cardinality, row_count, row_rng)
        for name, column in id_columns.items()
    }
    offer_advertisers = parameter_rng.integers(ADVERTISER_COLUMN.cardinality, size=offer_count)
    ids["advertiser"] = offer_advertisers[ids["offer"]]
    id_columns["advertiser"] = ADVERTISER_COLUMN

    factors = np.zeros((row_count, LATENT_FACTOR_COUNT))
    embeddings = {}
    for name, (cardinality, effect_std) in id_columns.items():
        effects = parameter_rng.normal(0, effect_std, (cardinality, LATENT_FACTOR_COUNT))
        factors += effects[ids[name]]
        embedding_table = parameter_rng.normal(size=(cardinality, INTERACTION_DIMENSION))
        embeddings[name] = embedding_table.astype(np.float32)[ids[name]]
    for left_name, right_name in INTERACTING_COLUMNS:
        factors[:, 0] += 0.12 * (embeddings[left_name] * embeddings[right_name]).sum(axis=1)

    views = row_rng.negative_binomial(1, 0.25, row_count)  # The user's earlier views of the offer.
    idle_hours = row_rng.lognormal(3, 1.3, row_count).round(1)
    price = parameter_rng.lognormal(3.5, 0.9, offer_count).round(2)[ids["offer"]]
    hour = row_rng.integers(24, size=row_count)
    is_new_user = row_rng.random(row_count) < 0.1
    factors[:, 0] += 0.45 * np.log1p(views) - 0.07 * views  # Rises at first, then falls.
    factors[:, 0] += np.where(is_new_user, -0.2, -0.15 * (np.log1p(idle_hours) - 3))
    factors[:, 1] -= 0.35 * (np.log(price) - 3.5)
    factors[:, 2] += 0.35 * np.sin(hour / 24 * 2 * np.pi)

    columns = {
        name: _make_id_labels(name, ids[name], column.cardinality)
        for name, column in id_columns.items()
    }
    columns["views"] = views
    columns["idle_hours"] = pa.array(idle_hours, mask=is_new_user)
    columns["price"] = price
    columns["hour"] = hour
    true_probabilities = {}
    for name, (intercept, factor_weights) in OUTCOME_MODELS.items():
        probabilities = 1 / (1 + np.exp(-intercept - (factors * factor_weights).sum(axis=1)))
        true_probabilities[name] = probabilities
        columns[name] = (row_rng.random(row_count) < probabilities).astype(np.int8)
    return pa.table(columns), true_probabilities


def _sample_zipf_ids(cardinality: int, row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample `row_count` ids, where the probability of id `i` is proportional to `1 / (i + 2)`."""
    weights = 1 / (np.arange(cardinality) + 2.0)
    return rng.choice(cardinality, row_count, p=weights / weights.sum())


def _make_id_labels(column_name: str, ids: np.ndarray, cardinality: int) -> pa.Array:
    """Return `ids` as dictionary-encoded labels such as "offer-7"."""
    labels = [f"{column_name}-{index}" for index in range(cardinality)]
    return pa.DictionaryArray.from_arrays(ids, labels)


def make_rotated_digits(image_pattern: str | None) -> pa.Table:
    """Return a table of digit images, each rotated by a random angle of 0 to 180 degrees.

    The columns are the pixels, the class `digit`, the regression target `angle`, and `image`, the
    index of the source image. `image_pattern` names the image files; None selects scikit-learn's
    digits.
    """
    images, digits = _load_digit_images(image_pattern)
    image_indices = np.flatnonzero(np.isin(digits, ROTATED_DIGIT_CLASSES))
    if not len(image_indices):
        raise InputError(f"{image_pattern} has none of the digits {ROTATED_DIGIT_CLASSES}")
    image_indices = image_indices.repeat(ceil_div(MIN_ROTATED_ROW_COUNT, len(image_indices)))
    rng = np.random.default_rng(derive_stage_seed("angles", 0))
    angles = rng.uniform(0, 180, len(image_indices))
    rotated_images = rotate_images(
        torch.from_numpy(images[image_indices]).float(), torch.from_numpy(angles).float()
    )
    pixel_columns = rotated_images.flatten(1).numpy().T
    columns = {f"pixel{index}": values for index, values in enumerate(pixel_columns)}
    columns["digit"] = digits[image_indices]
    columns["angle"] = angles
    columns["image"] = image_indices
    return pa.table(columns)


def rotate_images(images: Tensor, degrees: Tensor) -> Tensor:
    """Rotate `images` counterclockwise about their centers.

    `images` has shape (image_count, side_length, side_length), and `degrees` (image_count,).
    """
    radians = degrees.deg2rad()
    cos = radians.cos()
    sin = radians.sin()
    zeros = torch.zeros_like(degrees)
    transforms = torch.stack([cos, -sin, zeros, sin, cos, zeros], dim=1).view(-1, 2, 3)
    batch = images[:, None]  # Add a channel axis.
    grid = affine_grid(transforms, list(batch.shape), align_corners=False)
    return grid_sample(batch, grid, align_corners=False)[:, 0]


def _load_digit_images(pattern: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return images of shape (image_count, side_length, side_length) and their digit labels."""
    if pattern is None:
        from sklearn.datasets import load_digits  # The import takes about a second.

        dataset = load_digits()
        return dataset.images, dataset.target
    pixels, digits = read_vectors(find_files(pattern))
    side_length = math.isqrt(pixels.shape[1])
    if digits is None or side_length**2 != pixels.shape[1]:
        raise InputError(
            f"{pattern} must contain an array x with one flattened square image per row, "
            "and an array y of digit labels"
        )
    return pixels.reshape(-1, side_length, side_length), digits
