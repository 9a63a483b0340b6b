import pytest
import torch

from binexp.encoders import EMBEDDERS
from binexp.encoders.config import OBJECTIVES, make_encoder_config
from binexp.fields import get_option_specs
from binexp.options import ModelOptions


def test_option_choices_match_registries():
    """`options.py` must not import torch, so it repeats the keys of the registries."""
    option_specs = get_option_specs(ModelOptions)

    assert option_specs["embedder"].choices == ("full", *EMBEDDERS)
    assert option_specs["objective"].choices == tuple(OBJECTIVES)


@pytest.mark.parametrize("objective_name", OBJECTIVES)
def test_objective_factory_matches_built_objective(objective_name, inputs):
    factory = make_encoder_config({"objective": objective_name}).objective

    objective = factory.build_objective(
        inputs.targets, slice(1_000), class_vectors=None, dimension=8, rng=torch.Generator()
    )

    assert objective.has_linear_logits == factory.has_linear_logits
    ((target, logits),) = objective(objective.to_embedding(torch.ones(2, 8)))
    assert logits.shape == (2, target.output_count)
