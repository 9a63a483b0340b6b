"""The behavior that `Binarizer` and `FittedBinarizer` give every method."""

import pickle

import numpy as np
import pytest
import torch

from binexp.binarizers import BINARIZERS, make_binarizer
from binexp.binarizers.base import check_bit_count
from binexp.exceptions import InputError, UnsupportedBitCountError


def test_trains_encoder_requires_joint_option():
    assert BINARIZERS["ste"](hashes=8, joint=True).trains_encoder
    assert not any(method_class(hashes=8).trains_encoder for method_class in BINARIZERS.values())


def test_shared_fit_config_is_longest_code_of_nested_method():
    short_method = BINARIZERS["distil"](hashes=8, max_hashes=64)
    expected = BINARIZERS["distil"](hashes=64, max_hashes=64)

    assert short_method.get_shared_fit_config() == expected
    assert BINARIZERS["lsh"](hashes=8).get_shared_fit_config() is None


@pytest.mark.parametrize("method_name", ["lsh", "sign"])
def test_select_bits_keeps_selected_columns(method_name, fit_method, held_out_vectors):
    model = fit_method(method_name, held_out_vectors.shape[1])
    indices = torch.tensor([0, 3, 4, 9])
    expected = model.encode(held_out_vectors).unpack_bits()[:, indices.numpy()]

    pruned_model = model.select_bits(indices, indices)

    codes = pruned_model.encode(held_out_vectors)
    assert np.array_equal(codes.unpack_bits(), expected)
    nearest_indices = pruned_model.make_search(codes, 1)(held_out_vectors)[:, 0]
    assert np.array_equal(codes.packed[nearest_indices], codes.packed)


def test_pruned_model_rejects_float_query(fit_method, held_out_vectors):
    indices = torch.arange(8)
    model = fit_method("rabitq", 84).select_bits(indices, indices)
    codes = model.encode(held_out_vectors)
    expected = "this model is pruned; export it without --prune"

    with pytest.raises(InputError, match=expected):
        model.make_search(codes, 1)
    with pytest.raises(InputError, match=expected):
        model.to_faiss(codes)


@pytest.mark.parametrize(
    ("method_name", "bit_count", "expected"),
    [("float", 0, "IndexFlatL2"), ("kmh", 8, "IndexBinaryFlat"), ("pq", 8, "IndexPreTransform")],
)
def test_faiss_index_matches_distance(
    method_name, bit_count, expected, fit_method, held_out_vectors
):
    model = fit_method(method_name, bit_count)

    index = model.to_faiss(model.encode(held_out_vectors))

    assert type(index).__name__ == expected
    assert index.ntotal == len(held_out_vectors)


def test_check_bit_count_bounds_are_inclusive():
    check_bit_count(4, minimum=4, maximum=8)
    check_bit_count(8, minimum=4, maximum=8)
    for bit_count in (3, 9):
        with pytest.raises(UnsupportedBitCountError, match="it supports 4 to 8 bits"):
            check_bit_count(bit_count, minimum=4, maximum=8)


@pytest.mark.parametrize(
    ("method_name", "bit_count", "supported"),
    [
        ("itq", 17, "1 to 16 bits"),
        ("sign", 8, "exactly 16 bits"),
        ("vq", 13, "1 to 12 bits"),
        ("kmh-naive", 4, "1 to 3 bits"),
        ("ste", 1_025, "1 to 1,024 bits"),
        ("distil", 257, "1 to 256 bits, the value of max_hashes"),
        ("pq", 12, "multiples of 8 bits up to 128"),
        ("subic", 6, "multiples of 4 bits up to 1,024"),
        ("rabitq", 64, "65 to 4,160 bits, including 64 for two float32 values"),
    ],
)
def test_unsupported_bit_count_error_names_supported_range(method_name, bit_count, supported):
    with pytest.raises(UnsupportedBitCountError) as raised:
        make_binarizer(method_name, {"hashes": bit_count}, 16)

    expected = (
        f"{method_name} does not support {bit_count:,} bits from 16 floats; it supports {supported}"
    )
    assert str(raised.value) == expected
    assert str(pickle.loads(pickle.dumps(raised.value))) == expected
