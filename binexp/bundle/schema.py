"""The stored names of bundle formats 1 and 2, and the Python names that they map to.

Tags and dict keys are stored in `model.safetensors` and hashed into `code_version`, as is the order
of a class's fields: never change them. To rename a class, a field or a module attribute, change
only the Python name in its entry. A new field needs a default, which older bundles get.

Each `*_WEIGHTS` table translates the `state_dict` keys of the module class that it is named after.
The order in which a module assigns its attributes is hashed into `code_version` too.

Classes that can occupy the same attribute share one `ModuleSchema`. Among them, a stored name maps
to one attribute name, and different stored names map to different attribute names.
"""

from binexp.binarizers.base import PrunedModel
from binexp.binarizers.control import IdentityModel
from binexp.binarizers.distil.networks import SkipMLPHash
from binexp.binarizers.distil.residual import ResidualQuantizer
from binexp.binarizers.lsh import ProbitHash
from binexp.binarizers.planes import Planes
from binexp.binarizers.pq import ProductQuantizer
from binexp.binarizers.rabitq import RaBitQModel
from binexp.binarizers.threshold import ThresholdHash
from binexp.binarizers.trainable import MLPHash
from binexp.bundle.drift import ColumnProfile, ScaleProfile
from binexp.bundle.model import BundleModel, InputSchema
from binexp.core.outcomes import BinaryOutcome, MulticlassOutcome, NumericOutcome
from binexp.core.outliers import Compressor, Imputer
from binexp.core.serialization import ClassSchema, ModuleSchema, Schema
from binexp.data.preprocessing import Preprocessor, Scaler
from binexp.encoders.embedding import FittedEncoder
from binexp.heads.base import Head

LINEAR_WEIGHTS: ModuleSchema = {
    "weight": "weight",
    "bias": "bias",
}
# A `Sequential` of `Linear` and `BatchNorm` layers.
SEQUENTIAL_WEIGHTS: ModuleSchema = {
    **LINEAR_WEIGHTS,
    "running_mean": "running_mean",
    "running_var": "running_var",
    "num_batches_tracked": "num_batches_tracked",
}
EMBEDDING_TABLES_WEIGHTS: ModuleSchema = {
    "table": "table",
    "starts": "offsets",
}
UNIVERSAL_HASH_WEIGHTS: ModuleSchema = {
    "columns": "column_indices",
    "factors": "multipliers",
    "shifts": "increments",
}
HASHED_EMBEDDING_WEIGHTS: ModuleSchema = {
    "hashes": ("hasher", UNIVERSAL_HASH_WEIGHTS),
    "tables": ("tables", EMBEDDING_TABLES_WEIGHTS),
}
DENSE_HASH_ENCODING_WEIGHTS: ModuleSchema = {
    "own": ("id_hasher", UNIVERSAL_HASH_WEIGHTS),
    "sides": ("side_hasher", UNIVERSAL_HASH_WEIGHTS),
}
# Every module that `Embedder.build_module` returns.
EMBEDDER_WEIGHTS: ModuleSchema = {
    **HASHED_EMBEDDING_WEIGHTS,
    # `DoubleHashEmbedding`
    "halves": ("branches", HASHED_EMBEDDING_WEIGHTS),
    # `FrequencyEmbedding` and `QuotientRemainderEmbedding`
    "columns": "token_indices",
    # `FrequencyEmbedding`
    "own": ("frequent_tables", EMBEDDING_TABLES_WEIGHTS),
    "rest": ("hashed_embedding", HASHED_EMBEDDING_WEIGHTS),
    # `QuotientRemainderEmbedding`
    "remainders": ("remainder_tables", EMBEDDING_TABLES_WEIGHTS),
    "quotients": ("quotient_tables", EMBEDDING_TABLES_WEIGHTS),
    # `WeightedHashEmbedding`
    "weights": ("importance_weights", HASHED_EMBEDDING_WEIGHTS),
    "components": ("components", HASHED_EMBEDDING_WEIGHTS),
    # Each `HashDecoder` in `ColumnDecoders`
    "encoding": ("encoding", DENSE_HASH_ENCODING_WEIGHTS),
    "layers": ("layers", SEQUENTIAL_WEIGHTS),
}
FALLBACK_VECTORS_WEIGHTS: ModuleSchema = {
    "vectors": "vectors",
    "is_fitted": "is_fitted",
    "token_indices": "token_indices",
    "output_indices": "output_indices",
}
COLUMN_EMBEDDINGS_WEIGHTS: ModuleSchema = {
    "small": "full_table_indices",
    "tables": ("full_tables", EMBEDDING_TABLES_WEIGHTS),
    "compact": ("compact_embedding", EMBEDDER_WEIGHTS),
    "fallbacks": ("fallbacks", FALLBACK_VECTORS_WEIGHTS),
}
DISCRETIZER_WEIGHTS: ModuleSchema = {
    "tokens": "token_indices",
    "places": "scaler_indices",
}
CROSS_EMBEDDINGS_WEIGHTS: ModuleSchema = {
    "pairs": "pair_indices",
    "strides": "strides",
    "levels": ("discretizer", DISCRETIZER_WEIGHTS),
    "tables": ("tables", EMBEDDING_TABLES_WEIGHTS),
}
# Every subclass of `Body`.
BODY_WEIGHTS: ModuleSchema = {
    "vectors": ("column_embeddings", COLUMN_EMBEDDINGS_WEIGHTS),
    "crosses": ("cross_embeddings", CROSS_EMBEDDINGS_WEIGHTS),
    "first": ("input_layer", LINEAR_WEIGHTS),
    "rest": ("hidden_layers", SEQUENTIAL_WEIGHTS),
    "top": ("supervised_layer", SEQUENTIAL_WEIGHTS),
}
PLATT_SCALING_WEIGHTS: ModuleSchema = {
    "coefficients": "coefficients",
}
# Every subclass of `TargetSubspace`.
TARGET_SUBSPACE_WEIGHTS: ModuleSchema = {
    "prototypes": "prototypes",
    "readout": ("readout", PLATT_SCALING_WEIGHTS),
}
# Every subclass of `Objective`.
OBJECTIVE_WEIGHTS: ModuleSchema = {
    # `LinearOutput`
    "linear": ("linear", LINEAR_WEIGHTS),
    # `PrototypeObjective`
    "saved": ("subspace_modules", TARGET_SUBSPACE_WEIGHTS),
}
NETWORK_WEIGHTS: ModuleSchema = {
    "body": ("body", BODY_WEIGHTS),
    "projection": ("projection", LINEAR_WEIGHTS),
    "objective": ("objective", OBJECTIVE_WEIGHTS),
}

# Fields that several classes inherit.
OUTCOME_FIELDS = {
    "name": "name",
    "role": "role",
    "values": "values",
    "weights": "weights",
    "classes": "classes",
    "teacher": "teacher_logits",
}
MLP_HASH_FIELDS = {
    "mean": "mean",
    "weights": "weights",
    "biases": "biases",
    "softening": "soft_bit_function",
    "cell_bits": "cell_bits",
    "levels": "level_of_bin_curve",
}

BUNDLE_CLASSES = (
    ClassSchema(
        "Model",
        BundleModel,
        {
            "layout": "input_schema",
            "options": "options",
            "encoder": "encoder",
            "coder": "binarizer_model",
            "outcomes": "outcomes",
            "heads": "heads",
            "mean": "embedding_mean",
            "imputer": "imputer",
        },
    ),
    ClassSchema(
        "Layout",
        InputSchema,
        {
            "kinds": "kinds",
            "vector_width": "vector_dimension",
            "embedding": "embedding_columns",
            "read": "read_options",
            "spellings": "column_formats",
            "profiles": "profiles",
            "normalizes_units": "normalizes_units",
        },
    ),
    ClassSchema(
        "ColumnProfile",
        ColumnProfile,
        {
            "present_fraction": "present_fraction",
            "is_discrete": "is_discrete",
            "seen_fraction": "seen_fraction",
            "scale": "scale",
        },
    ),
    ClassSchema(
        "ScaleProfile",
        ScaleProfile,
        {
            "median": "median",
            "low": "low",
            "high": "high",
            "majority_low": "majority_low",
            "majority_high": "majority_high",
            "counts_zeros": "includes_zeros",
        },
    ),
    ClassSchema(
        "Encoder",
        FittedEncoder,
        {
            "preprocessor": "preprocessor",
            "weights": "weights",
            "curve": "curve",
            "best_epoch": "best_epoch",
            "figures": "metrics",
        },
        state_dicts={"weights": NETWORK_WEIGHTS},
    ),
    ClassSchema(
        "Preprocessor",
        Preprocessor,
        {
            "vocabularies": "vocabularies",
            "scales": "scalers",
            "hashed": "hashed_columns",
            "bins": "bin_count",
            "crosses": "crosses",
            "binned": "binned_columns",
            "fallback_columns": "fallback_columns",
            "has_wide_ids": "has_wide_ids",
            "id_columns": "id_columns",
        },
    ),
    ClassSchema(
        "Scale",
        Scaler,
        {
            "numbers": "input_knots",
            "places": "output_knots",
            "missing": "missing_output",
            "median": "median",
            "max_deviation": "max_deviation",
        },
    ),
    ClassSchema(
        "Imputer",
        Imputer,
        {
            "median": "median",
            "coordinate_limits": "coordinate_limits",
            "radius": "radius",
            "compressor": "compressor",
        },
    ),
    ClassSchema(
        "Compressor",
        Compressor,
        {
            "columns": "column_indices",
            "thresholds": "thresholds",
            "maxima": "maxima",
        },
    ),
    ClassSchema("Binary", BinaryOutcome, OUTCOME_FIELDS),
    ClassSchema("Multiclass", MulticlassOutcome, OUTCOME_FIELDS),
    ClassSchema(
        "Numeric",
        NumericOutcome,
        {
            **OUTCOME_FIELDS,
            "centre": "center",
            "scale": "scale",
        },
    ),
    ClassSchema(
        "Head",
        Head,
        {
            "weights": "weights",
            "biases": "biases",
        },
    ),
    ClassSchema("Identity", IdentityModel, {}),
    ClassSchema(
        "Planes",
        Planes,
        {
            "normals": "normals",
            "cuts": "thresholds",
        },
    ),
    ClassSchema(
        "Cuts",
        ThresholdHash,
        {
            "cuts": "thresholds",
        },
    ),
    ClassSchema(
        "GaussianPlanes",
        ProbitHash,
        {
            "quantiles": "quantiles",
            "planes": "planes",
        },
    ),
    ClassSchema(
        "ScaledSigns",
        RaBitQModel,
        {
            "mean": "mean",
            "planes": "planes",
        },
    ),
    ClassSchema(
        "Quantiser",
        ProductQuantizer,
        {
            "mean": "mean",
            "basis": "basis",
            "centres": "centroids",
            "searched_by": "search_distance",
        },
    ),
    ClassSchema("Net", MLPHash, MLP_HASH_FIELDS),
    ClassSchema("WideNet", SkipMLPHash, MLP_HASH_FIELDS),
    ClassSchema(
        "Cascade",
        ResidualQuantizer,
        {
            "mean": "mean",
            "student": "student",
            "normals": "normals",
            "feedback": "feedback",
            "cuts": "thresholds",
            "shares": "bit_means",
            "decoder": "decoder",
        },
    ),
    ClassSchema(
        "Pruned",
        PrunedModel,
        {
            "whole": "base_model",
            "bits": "bit_indices",
            "inputs": "indicator_indices",
        },
    ),
)
BUNDLE_SCHEMA = Schema(BUNDLE_CLASSES)
