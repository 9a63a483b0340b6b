"""The student network and neighbor distillation."""

from dataclasses import replace

import torch

from binexp.binarizers.distil.method import Distil
from binexp.metrics.retrieval import score_hamming_search
from binexp.neighbors.euclidean import find_nearest_rows
from binexp.nn.layers import make_generator
from tests.binarizers.helpers import compute_r2, encode_to_bits


def compute_radial_logits(x):
    """Return logits for three classes that depend only on the distance to the data's mean."""
    radii = (x - 1).norm(dim=1, keepdim=True)
    logits = 2 * radii - 3.5
    return torch.cat([logits, -logits, torch.zeros_like(logits)], dim=1)


def test_student_fits_nonlinear_logits(inputs, held_out_vectors):
    logits = compute_radial_logits(torch.cat([inputs.train, inputs.val]))

    model = Distil(hashes=8).fit(replace(inputs, logits={"y": logits}), make_generator("test", 0))

    assert model.student is not None
    bits = encode_to_bits(model, held_out_vectors)
    assert compute_r2(bits, compute_radial_logits(held_out_vectors)) > 0.8


def test_student_is_omitted_for_linear_logits(fit_method):
    assert fit_method("distil", 8).student is None


def test_neighbor_distillation_has_higher_recall_than_itq(fit_method, inputs, held_out_vectors):
    true_neighbor_indices = find_nearest_rows(held_out_vectors, inputs.train, 10).numpy()

    def compute_recall(model):
        query_codes = model.encode(held_out_vectors).packed
        database_codes = model.encode(inputs.train).packed
        metrics = score_hamming_search(query_codes, database_codes, true_neighbor_indices)
        return metrics["recall_10_at_10"]

    method = Distil(hashes=16, max_hashes=32, hidden=32, epochs=2)
    unlabeled_inputs = replace(inputs, targets=[], logits={})

    model = method.fit(unlabeled_inputs, make_generator("test", 0))

    assert compute_recall(model) > compute_recall(fit_method("itq", 16)) + 0.02
