import pandas as pd
import pytest
import torch

from binexp.encoders.config import make_encoder_config
from binexp.encoders.model import EncoderTrainer, train_encoder
from binexp.encoders.prototypes import make_prototypes, optimize_prototypes
from binexp.nn.layers import make_generator

CONFIG = make_encoder_config(
    {"objective": "prototypes", "encoder.epochs": 2, "encoder.output_width": 4}
)
CLASS_VECTORS_COMMAND = "run --data sklearn:iris --method dense --class-vectors names.csv"


def compute_min_cosine_distance(prototypes):
    return 1 - (prototypes @ prototypes.T).fill_diagonal_(-1).max()


def build_untrained_network(dataset):
    preprocessor = CONFIG.fit_preprocessor(dataset)
    return EncoderTrainer(CONFIG, dataset, preprocessor, make_generator("encoder", 0)).network


@pytest.fixture
def _write_class_vectors():
    frame = pd.DataFrame({"class": [2, 0, 1], "a": [1, 0, 1], "b": [0, 1, 0.2]})
    frame.to_csv("names.csv", index=False)


@pytest.mark.parametrize(("class_count", "dimension"), [(2, 1), (5, 4), (26, 128)])
def test_make_prototypes_returns_regular_simplex(class_count, dimension):
    prototypes = make_prototypes(class_count, dimension, make_generator("test", 0))

    expected_cosines = (class_count * torch.eye(class_count) - 1) / (class_count - 1)
    torch.testing.assert_close(prototypes @ prototypes.T, expected_cosines)


@pytest.mark.parametrize(
    ("class_count", "dimension", "min_distance"),
    [(100, 100, 0.95), (12, 3, 0.98 * (1 - 5**-0.5)), (16, 8, 0.97)],
    ids=["paper", "icosahedron", "cross-polytope"],
)
def test_optimize_prototypes_approaches_optimal_separation(class_count, dimension, min_distance):
    prototypes = optimize_prototypes(class_count, dimension, make_generator("test", 0))

    assert compute_min_cosine_distance(prototypes) >= min_distance
    assert prototypes.norm(dim=1) == pytest.approx(1)


def test_make_prototypes_preserves_clusters_of_class_vectors():
    rng = make_generator("test", 0)
    cluster_ids = torch.arange(12) // 4
    class_vectors = torch.eye(3)[cluster_ids] + 0.1 * torch.randn(12, 3, generator=rng)

    prototypes = make_prototypes(12, 3, rng, class_vectors)

    cosines = prototypes @ prototypes.T
    is_same_cluster = cluster_ids[:, None] == cluster_ids
    within_cluster_mean = cosines[is_same_cluster & ~torch.eye(12).bool()].mean()
    between_cluster_mean = cosines[~is_same_cluster].mean()
    assert within_cluster_mean > between_cluster_mean + 0.5
    assert compute_min_cosine_distance(prototypes) > 0.1


def test_train_encoder_keeps_prototypes_fixed_and_normalizes_embeddings(load_dataset):
    dataset = load_dataset("sklearn:iris")
    initial_weights = build_untrained_network(dataset).state_dict()

    embedding = train_encoder(CONFIG, 0, dataset)

    key = "objective.subspace_modules.0.prototypes"
    assert torch.equal(embedding.encoder.weights[key], initial_weights[key])
    assert embedding.vectors.norm(dim=1) == pytest.approx(1, abs=1e-5)


def test_prototype_loss_is_scale_invariant(load_dataset):
    objective = build_untrained_network(load_dataset("sklearn:iris")).objective
    activations = torch.randn(9, 4, generator=make_generator("z", 0))
    row_indices = torch.arange(9)

    expected = objective.compute_loss(objective.to_embedding(activations), row_indices)
    actual = objective.compute_loss(objective.to_embedding(7 * activations), row_indices)

    torch.testing.assert_close(actual, expected)


def test_prototypes_fit_class_and_angle_in_three_dimensions(run_cli, list_runs):
    run_cli(
        "run --data rotated-digits --method dense --objective prototypes"
        " --set encoder.output_width=3 --set encoder.epochs=10"
    )

    (run,) = list_runs()
    assert run["test_accuracy"] > 0.85
    assert 2 < run["test_mae.angle"] < 20, "the error must be in degrees"


def test_prototypes_reject_insufficient_dimension(run_cli):
    command = "run --data rotated-digits --objective prototypes --set encoder.output_width=2"

    result = run_cli(command, status=2)

    assert "need an embedding dimension of at least 3, but it is 2" in result.stderr


@pytest.mark.usefixtures("_write_class_vectors")
def test_privileged_option_controls_use_of_class_vectors(run_cli, list_runs):
    run_cli(
        f"{CLASS_VECTORS_COMMAND} --objective prototypes --set prototypes.privileged=true,false"
    )

    privileged_run, control_run = list_runs()
    assert privileged_run["test_bss"] != control_run["test_bss"]
    assert privileged_run["test_bss"] > 0.7
    assert control_run["test_bss"] > 0.7


@pytest.mark.usefixtures("_write_class_vectors")
def test_class_vectors_require_prototype_objective(run_cli):
    assert "requires --objective prototypes" in run_cli(CLASS_VECTORS_COMMAND, status=2).stderr


def test_class_vectors_require_row_for_each_class(run_cli):
    pd.DataFrame({"class": [2, 0], "a": [1, 0]}).to_csv("names.csv", index=False)

    result = run_cli(f"{CLASS_VECTORS_COMMAND} --objective prototypes", status=2)

    assert "exactly one row for 1" in result.stderr
