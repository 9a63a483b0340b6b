"""`EncoderConfig`, which holds every setting that determines the dense embedding."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from binexp.data.dataset import Dataset
from binexp.data.preprocessing import Preprocessor
from binexp.encoders import EMBEDDERS
from binexp.encoders.base import Architecture, Embedder, LinearObjectiveFactory, ObjectiveFactory
from binexp.encoders.mlp import DefaultArchitecture, ScarfArchitecture
from binexp.encoders.prototypes import PrototypeObjectiveFactory
from binexp.encoders.scarf import Scarf
from binexp.exceptions import InfeasibleConfigError
from binexp.fields import build_options
from binexp.options import ENCODER_PREFIX, EncoderOptions, ModelOptions

OBJECTIVES: dict[str, type[ObjectiveFactory]] = {
    "softmax": LinearObjectiveFactory,
    "prototypes": PrototypeObjectiveFactory,
}
# The non-default choices of `ModelOptions`. Each key is the prefix of that component's options.
ENCODER_COMPONENTS: dict[str, type] = {
    **EMBEDDERS,
    "scarf": Scarf,
    **{name: factory for name, factory in OBJECTIVES.items() if name != ModelOptions.objective},
}


@dataclass(frozen=True)
class EncoderConfig:
    """An encoder's architecture, objective, compact embedder and pretraining method."""

    model_options: ModelOptions
    architecture: Architecture
    objective: ObjectiveFactory
    embedder: Embedder | None = None
    pretraining: Scarf | None = None

    @property
    def options(self) -> EncoderOptions:
        return self.architecture.options

    @property
    def dimension(self) -> int:
        """The dimension of the dense embedding."""
        return self.options.output_width or self.options.width

    @property
    def components(self) -> dict[str, Any]:
        """The non-default components, by their keys in `ENCODER_COMPONENTS`."""
        components = {
            self.model_options.embedder: self.embedder,
            self.model_options.pretrain: self.pretraining,
            self.model_options.objective: self.objective,
        }
        return {name: value for name, value in components.items() if name in ENCODER_COMPONENTS}

    def fit_preprocessor(self, dataset: Dataset) -> Preprocessor:
        """Fit the preprocessor on the training rows of `dataset`, with duplicates merged."""
        return self.architecture.fit_preprocessor(dataset.merge_copies(), self.embedder)

    def check_dataset(self, dataset: Dataset) -> None:
        """Raise `InfeasibleConfigError` or `InputError` if a component cannot fit `dataset`."""
        if self.pretraining:
            self.pretraining.count_corrupted_columns(len(dataset.columns))
        try:
            self.objective.check_dimension(dataset.targets, self.dimension)
        except InfeasibleConfigError as error:
            raise InfeasibleConfigError(f"{self.model_options.objective}: {error}") from None
        if not self.embedder:
            return
        preprocessor = self.fit_preprocessor(dataset)
        try:
            self.embedder.allocate_budget(
                preprocessor, self.architecture.lookup_dimension, penalty=0
            )
        except InfeasibleConfigError as error:
            raise InfeasibleConfigError(
                f"{self.model_options.embedder} with budget={self.model_options.budget:g}: {error}"
            ) from None


def make_encoder_config(values: Mapping[str, Any]) -> EncoderConfig:
    """Build the configuration from `values` by full option name. Absent options get defaults."""
    model_options = build_options(ModelOptions, values)
    options = build_options(EncoderOptions, values, ENCODER_PREFIX)
    architecture_class = ScarfArchitecture if options.preset == "scarf" else DefaultArchitecture
    objective_name = model_options.objective

    def build_component(name: str, **field_values: Any) -> Any:
        if name not in ENCODER_COMPONENTS:
            return None
        return build_options(ENCODER_COMPONENTS[name], values, f"{name}.", **field_values)

    return EncoderConfig(
        model_options=model_options,
        architecture=architecture_class(options),
        objective=build_options(OBJECTIVES[objective_name], values, f"{objective_name}."),
        embedder=build_component(model_options.embedder, budget=model_options.budget),
        pretraining=build_component(model_options.pretrain),
    )
