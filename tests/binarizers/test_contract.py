"""The contract that every method in `BINARIZERS` must satisfy."""

from pathlib import Path

import numpy as np
import pytest
import torch

from binexp.binarizers import BINARIZERS
from binexp.binarizers.base import NestedBinarizer
from binexp.binarizers.trainable import Trainable
from binexp.core.serialization import load_artifact, save_artifact
from binexp.exceptions import UnsupportedBitCountError
from binexp.nn.layers import make_generator
from binexp.utils.arithmetic import ceil_div

# Lower bounds on a method's test BSS on `click_frame`, as a fraction of the baseline's. The
# comments give the lowest fraction of seeds 0, 1 and 2.
DEFAULT_MIN_BSS_FRACTION = 0.9  # 0.95, for itq
MIN_BSS_FRACTIONS = {
    "float": 0.98,  # 1.00
    "distil": 0.98,  # 1.00
    "rabitq": 0.85,  # 0.92
    "sign": 0.85,  # 0.92
    "threshold": 0.85,  # 0.91
    "kmh-naive": 0.8,  # 0.85
    "ssh": 0.7,  # 0.79
    "pca": 0.7,  # 0.78
    "opq": 0.45,  # 0.53
}


def make_valid_options(method_name, dimension):
    """Return a supported bit count, and options that make the fit fast."""
    method_class = BINARIZERS[method_name]
    if issubclass(method_class, NestedBinarizer):
        # The first bits encode only the logits, so a short code does not identify a vector.
        return {"hashes": 96, "max_hashes": 128}
    default_bit_count = method_class.get_default_bit_count(dimension)
    if not method_class.accepts_hashes:
        return {"hashes": default_bit_count}
    options = {"epochs": 1} if issubclass(method_class, Trainable) else {}
    try:
        method_class(hashes=16).check(dimension)
    except UnsupportedBitCountError:
        return options | {"hashes": default_bit_count}
    return options | {"hashes": 16}


def assert_codes_equal(actual, expected):
    np.testing.assert_array_equal(actual.packed, expected.packed)
    if expected.side_values is None:
        assert actual.side_values is None
    else:
        assert torch.allclose(actual.side_values, expected.side_values, rtol=1e-5)


def compute_float_distances(model, codes, queries):
    """Return the float-query distances, with shape (query_count, code_count)."""
    ((distances, _),) = model.make_float_scan(codes).iterate_distances(queries)
    return torch.from_numpy(distances.T)


@pytest.fixture(scope="module", params=BINARIZERS)
def method_name(request):
    return request.param


@pytest.fixture(scope="module")
def options(method_name, inputs):
    return make_valid_options(method_name, dimension=inputs.train.shape[1])


@pytest.fixture(scope="module")
def model(method_name, options, inputs):
    return BINARIZERS[method_name](**options).fit(inputs, make_generator("test", 0))


def test_encode_returns_distinct_codes_of_requested_length(model, options, held_out_vectors):
    codes = model.encode(held_out_vectors)

    assert codes.bits_per_row == options["hashes"]
    assert codes.packed.shape == (len(held_out_vectors), ceil_div(codes.bit_count, 8))
    assert len(np.unique(codes.packed, axis=0)) >= 8


def test_fit_depends_only_on_its_generator(model, method_name, options, inputs, held_out_vectors):
    global_rng_state = torch.get_rng_state()

    refitted_model = BINARIZERS[method_name](**options).fit(inputs, make_generator("test", 0))

    assert_codes_equal(refitted_model.encode(held_out_vectors), model.encode(held_out_vectors))
    assert torch.equal(torch.get_rng_state(), global_rng_state)


def test_encode_is_independent_of_batch(model, held_out_vectors):
    expected = model.encode(held_out_vectors)[5:6]

    assert_codes_equal(model.encode(held_out_vectors[5:6]), expected)


def test_reloaded_model_gives_same_codes(model, held_out_vectors):
    expected = model.encode(held_out_vectors)

    save_artifact(model, Path("model"))

    assert_codes_equal(load_artifact(Path("model")).encode(held_out_vectors), expected)


def test_float_query_is_nearest_to_its_code(model, held_out_vectors):
    distances = compute_float_distances(model, model.encode(held_out_vectors), held_out_vectors)

    is_nearest = distances.diagonal() <= distances.amin(dim=1) + 1e-3
    assert is_nearest.float().mean() > 0.95


def test_fit_accepts_constant_vectors(method_name, options, fit_method, inputs):
    x = torch.ones_like(inputs.train[:300])

    model = fit_method(method_name, train=x, **options)

    codes = model.encode(x)
    assert len(np.unique(codes.packed, axis=0)) == 1
    assert compute_float_distances(model, codes, x[:2]).isfinite().all()


@pytest.mark.usefixtures("click_frame")
def test_cli_run_reaches_minimum_scores_with_every_method(run_cli, list_runs):
    trainable_names = [name for name, cls in BINARIZERS.items() if issubclass(cls, Trainable)]
    epoch_flags = " ".join(f"--set {name}.epochs=1" for name in trainable_names)
    command = "run --data log.csv --target click --drop buy --retrieval --set encoder.width=24"

    run_cli(f"{command} {epoch_flags} --method {','.join(BINARIZERS)}")

    baseline, *runs = list_runs()
    assert [run["method"] for run in runs] == list(BINARIZERS)
    assert baseline["test_bss"] > 0.4
    assert baseline["recall_10_at_100"] == 1
    for run in runs:
        method_name = run["method"]
        min_bss_fraction = MIN_BSS_FRACTIONS.get(method_name, DEFAULT_MIN_BSS_FRACTION)
        assert run["test_bss"] > min_bss_fraction * baseline["test_bss"], method_name
        assert run["recall_10_at_100"] > 0.2, method_name
        assert ("test_soft_bss" in run) == (method_name in trainable_names), method_name


def test_cli_methods_lists_every_method(run_cli):
    assert set(BINARIZERS) <= set(run_cli("methods").stdout.split())


@pytest.mark.usefixtures("click_frame")
def test_unsupported_bit_count_fails_alone_and_is_skipped_in_grid(run_cli, list_runs):
    command = "run --data log.csv --target click --method itq --hashes"

    assert "it supports 1 to 128 bits" in run_cli(f"{command} 256", status=2).stderr
    assert "Skipped: itq does not support 256" in run_cli(f"{command} 8,256").stderr
    assert [run["hashes"] for run in list_runs()] == [None, 8]
