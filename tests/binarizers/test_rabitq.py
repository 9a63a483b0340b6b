"""`rabitq`."""

import pytest
import torch


def estimate_squared_distances(model, x):
    """Return the estimates for all pairs of rows of `x`, as (query_count, code_count)."""
    compute_distances = model.make_distance_function(model.encode(x))
    squared_query_norms = (x - model.mean).square().sum(dim=1, keepdim=True)
    return compute_distances(model.prepare_float_queries(x)).T + squared_query_norms


def test_rabitq_distance_estimate_is_unbiased(fit_method, held_out_vectors):
    x = held_out_vectors[:20]
    expected = torch.cdist(x, x).square()

    models = [fit_method("rabitq", 128, seed=seed) for seed in range(100)]
    estimates = torch.stack([estimate_squared_distances(model, x) for model in models])

    assert estimates[0].diagonal().abs().max() < 1e-3
    single_seed_error = (estimates[0] - expected).abs().mean()
    seed_mean_error = (estimates.mean(dim=0) - expected).abs().mean()
    assert seed_mean_error < 0.2 * single_seed_error


def test_rabitq_cosine_of_vector_and_signs_matches_paper(fit_method, held_out_vectors):
    z = fit_method("rabitq", 128, seed=99).compute_scores(held_out_vectors)

    cosines = z.abs().sum(dim=1) / z.shape[1] ** 0.5 / z.norm(dim=1)

    assert cosines.mean() == pytest.approx(0.8, abs=0.02)  # sqrt(2 / pi)
