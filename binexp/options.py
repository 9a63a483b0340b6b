"""The options that all methods share, and the constants that several layers need.

Flags, YAML keys and `docs/options.md` are generated from these declarations. The docstring of each
group is its heading on that page.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from binexp.fields import OptionSpec, get_option_specs, option

DEFAULT_LEDGER_PATH = "ledger.sqlite"
SIMULATOR = "clicks"
ROTATED_DIGITS = "rotated-digits"
SKLEARN_PREFIX = "sklearn:"
OPENML_PREFIX = "openml:"
IN_MEMORY_PREFIX = "python:"  # of the recorded source of a DataFrame or an array
BASELINE = "dense"
CONTROL = "float"
REFERENCE_METHODS = (BASELINE, CONTROL)  # codes are compared with these; `best` excludes them
DEFAULT_KEEP = 0.99
ENCODER_PREFIX = "encoder."
SPLITS = ("train", "val", "test")
EVALUATION_SPLITS = SPLITS[1:]
HOLDOUT = "holdout"  # the optional split between train and val
TIMED_STAGES = ("pretraining", "encoder", "dense", "joint", "binarizer", "code", "heads")
NEIGHBOR_COUNT = 10
RECALL_DEPTHS = {f"recall_{NEIGHBOR_COUNT}_at_{depth}": depth for depth in (10, 100, 1_000)}
RANKING_RECALL = "recall_10_at_100"  # the recall field by which codes are ranked
MAX_HASHES = 16_384
MAX_COLUMN_COUNT = 20_000
MAX_SEED = 2**32 - 1
COMPACT_EMBEDDERS = ("hash", "double", "frequency", "bloom", "qr", "hash-embedding", "dhe")
DEFAULT_NETWORK_ONLY = ("preset", "none")  # an `only_if` condition


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Data"""

    data: str = option(
        SIMULATOR,
        "A file or glob, sklearn:NAME, openml:ID, rotated-digits, or clicks (a simulated log).",
        flag="SOURCE",
        is_path=True,
        show_in_title=False,
    )
    target: str | None = option(None, "The column to predict.", flag="COL", show_in_title=False)
    also_target: tuple[str, ...] = option(
        (), "Additional targets.", flag="COLS", requires_target=True, show_in_title=False
    )
    probe: tuple[str, ...] = option(
        (), "Outcomes on which only heads are trained.", flag="COLS", requires_target=True
    )
    drop: tuple[str, ...] = option((), "Columns to ignore.", flag="COLS")
    allow_leak: tuple[str, ...] = option(
        (), "Features to keep although they determine an outcome.", flag="COLS"
    )
    allow_outliers: tuple[str, ...] = option(
        (), "Outcomes, weights or baselines whose extreme values are valid.", flag="COLS"
    )
    weight: str | None = option(
        None, "Row weights for every loss and score.", flag="COL", requires_target=True
    )
    task: str | None = option(
        None,
        "The type of the target; inferred by default.",
        flag="KIND",
        choices=("binary", "multiclass", "numeric"),
        requires_target=True,
        show_in_title=False,
    )
    positive: str | None = option(
        None,
        "The positive class: a label for the first target, or OUTCOME=LABEL for each.",
        flag="LABEL",
        is_mapping=True,
        requires_target=True,
        show_in_title=False,
    )
    split: str | None = option(
        None, "random, order, time:COL, group:COL or column:COL.", flag="SPEC"
    )
    cuts: tuple[str, ...] = option((), "The start times of the val and test splits.", flag="T1,T2")
    time_features: bool | None = option(
        None,
        "Use the hour, weekday and month of a time split's column; the default without --split.",
        flag="",
    )
    holdout: float | None = option(
        None,
        "Fraction of the training rows on which only heads are trained.",
        flag="FRACTION",
        low=0,
        high=0.99,
        requires_target=True,
    )
    split_seed: int = option(
        0,
        "Seed of a random or group split, and of label corruption.",
        flag="N",
        low=0,
        high=MAX_SEED,
    )
    embedding: str | None = option(
        None, "Columns that hold vectors: a pattern, or a list column.", flag="PATTERN"
    )
    labels: str | None = option(
        None, "A table of outcomes for a file of vectors.", flag="FILE", is_path=True
    )
    queries: str | None = option(
        None, "Query vectors, which replace the test rows.", flag="FILE", is_path=True
    )
    ground_truth: str | None = option(
        None, "The true neighbors of --queries, as .ivecs or .npy.", flag="FILE", is_path=True
    )
    baseline: str | None = option(
        None,
        "Your model's predictions: a column for the first target, or OUTCOME=COL for each.",
        flag="COL",
        is_mapping=True,
        requires_target=True,
    )
    as_features: bool = option(
        False, "Use the vectors as the encoder's features.", flag="", requires_target=True
    )
    class_vectors: str | None = option(
        None,
        "A table of one vector for each class, which guides prototype placement.",
        flag="FILE",
        is_path=True,
        requires_target=True,
    )
    images: str | None = option(
        None, "An .npz of square images, for rotated-digits.", flag="FILE", is_path=True
    )
    simulated_users: int = option(
        40_000,
        "Number of user ids in the simulated log.",
        low=1,
        high=100_000_000,
        key_default=40_000,
    )
    simulated_rows: int = option(
        200_000, "Number of rows in the simulated log.", low=1_000, high=100_000_000
    )
    simulation_seed: int = option(0, "Seed of the simulated log.", low=0, high=MAX_SEED)


@dataclass(frozen=True, kw_only=True)
class LabelCorruptionOptions:
    """Label corruption"""

    label_noise: float = option(
        0.0,
        "Fraction of training labels that are resampled at random.",
        flag="X",
        low=0,
        high=1,
        key_default=0.0,
    )
    labelled: float = option(
        1.0,
        "Fraction of training labels that are kept.",
        flag="X",
        low=1e-9,
        high=1,
        key_default=1.0,
    )
    labels_per_class: int | None = option(
        None, "Maximum training labels per class.", flag="N", low=1
    )
    imbalance: float = option(
        1.0,
        "Subsample the classes geometrically, the last by this factor.",
        flag="X",
        low=1,
        key_default=1.0,
    )


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Reading files"""

    header: bool | None = option(
        None, "Whether the first row names the columns; if not, they are 0, 1, 2...", flag=""
    )
    quoting: bool | None = option(
        None, "Whether double quotes enclose fields; needed if the file is ambiguous.", flag=""
    )
    encoding: str = option("utf-8", "The encoding of text files.", flag="NAME", key_default="utf-8")
    separator: str | None = option(
        None,
        "The field separator; needed if the file is ambiguous.",
        flag="NAME",
        choices=("comma", "semicolon", "tab", "pipe"),
    )
    decimal: str | None = option(
        None,
        "The decimal separator; needed if the numbers are ambiguous.",
        flag="MARK",
        choices=("point", "comma"),
    )
    date_format: str | None = option(
        None, "The strptime format of dates, such as %d/%m/%Y.", flag="FORMAT"
    )
    missing: tuple[str, ...] = option((), "Additional markers of a missing value.", flag="MARKERS")
    categorical: tuple[str, ...] = option((), "Columns to read as categories.", flag="COLS")
    numeric: tuple[str, ...] = option((), "Columns to parse as numbers.", flag="COLS")


@dataclass(frozen=True, kw_only=True)
class CodeOptions:
    """Code"""

    method: str = option("lsh", "The binarizer; `binexp methods` lists them.", flag="NAME")
    hashes: int = option(
        128,
        "Code length in bits; some methods have another default.",
        flag="BITS",
        low=1,
        high=MAX_HASHES,
    )
    seed: int = option(
        0, "Seed of the encoder, binarizer and heads.", flag="N", low=0, high=MAX_SEED
    )


@dataclass(frozen=True, kw_only=True)
class HeadOptions:
    """Head"""

    l1: float = option(0.0, "Weight of sum |w| in the loss.", flag="X", low=0, high=1_000)
    l2: float = option(0.0, "Weight of sum w^2 in the loss.", flag="X", low=0, high=1_000)
    bias: bool = option(True, "Fit an intercept.", flag="")
    hidden: int | None = option(
        None,
        "Number of hidden units, or 0 for a linear head; the baseline's by default.",
        flag="UNITS",
        low=0,
        high=4_096,
    )
    teacher: str | None = option(
        None,
        "What heads learn: the baseline's predictions (dense) or labels (default with --holdout).",
        flag="NAME",
        choices=("labels", "dense"),
        key_default="labels",
    )
    epochs: int = option(100, "Maximum number of epochs.", low=1, high=100_000)
    patience: int = option(
        3, "Stop after this many epochs without a better validation BSS.", low=1, high=100_000
    )


@dataclass(frozen=True, kw_only=True)
class RetrievalOptions:
    """Retrieval"""

    retrieval: bool | None = option(
        None, "Compute retrieval metrics; the default for vectors.", flag=""
    )
    max_queries: int = option(1_000, "Maximum number of queries per split.", low=1, high=1_000_000)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Dense embedding"""

    embedder: str = option(
        "full",
        "The embedding method for high-cardinality columns.",
        flag="NAME",
        choices=("full", *COMPACT_EMBEDDERS),
        key_default="full",
    )
    budget: float = option(
        0.25,
        "The embedder's parameter count, as a fraction of the full tables'.",
        flag="FRACTION",
        low=1e-9,
        high=1,
        only_if=("embedder", *COMPACT_EMBEDDERS),
    )
    pretrain: str = option(
        "none",
        "Self-supervised pretraining of the encoder.",
        flag="NAME",
        choices=("none", "scarf"),
        key_default="none",
    )
    objective: str = option(
        "softmax",
        "The encoder's training objective.",
        flag="NAME",
        choices=("softmax", "prototypes"),
        key_default="softmax",
    )


@dataclass(frozen=True, kw_only=True)
class EncoderOptions:
    """Encoder"""

    preset: str = option(
        "none",
        "Use a paper's architecture, optimizer and defaults.",
        choices=("none", "scarf"),
        key_default="none",
    )
    width: int = option(128, "Dimension of the embedding.", low=1, high=4_096)
    hidden: int = option(96, "Number of hidden units.", low=1, high=4_096)
    output_width: int | None = option(
        None, "Project the embedding to this many dimensions.", low=1, high=4_096
    )
    lookup_width: int = option(
        16,
        "Dimension of each column's lookup table.",
        low=1,
        high=256,
        only_if=DEFAULT_NETWORK_ONLY,
    )
    min_count: int = option(
        3, "Values with fewer training rows share one vector.", low=1, high=10**9
    )
    bins: int | None = option(
        None,
        "Maximum quantile bins per numeric column; 16 by default, or up to 32 with few columns.",
        low=1,
        high=256,
        only_if=DEFAULT_NETWORK_ONLY,
    )
    crosses: int = option(
        8,
        "Maximum number of feature crosses.",
        low=0,
        high=24,
        only_if=DEFAULT_NETWORK_ONLY,
    )
    rarity_penalty: float = option(
        30.0,
        "Weight of a lookup vector's squared norm, divided by its value's count.",
        low=0,
        only_if=DEFAULT_NETWORK_ONLY,
    )
    dropout: float = option(0.0, "Dropout rate.", low=0, high=0.9)
    rate: float = option(3e-3, "AdamW's learning rate.", low=1e-8)
    epochs: int = option(100, "Maximum number of epochs.", low=1, high=100_000)
    patience: int | None = option(
        None,
        "Stop after this many epochs without a better validation BSS; 2 to 8, by row count.",
        low=1,
        high=100_000,
    )


GROUP_PREFIXES: dict[type, str] = {
    DataOptions: "",
    CodeOptions: "",
    HeadOptions: "",
    RetrievalOptions: "",
    ModelOptions: "",
    LabelCorruptionOptions: "",
    ReadOptions: "",
    EncoderOptions: ENCODER_PREFIX,
}
SHARED_OPTIONS: dict[str, OptionSpec] = {
    name: spec
    for group, prefix in GROUP_PREFIXES.items()
    for name, spec in get_option_specs(group, prefix).items()
}
LABEL_CORRUPTION_NAMES = tuple(get_option_specs(LabelCorruptionOptions))
DATA_NAMES = {
    *get_option_specs(DataOptions),
    *get_option_specs(ReadOptions),
    *LABEL_CORRUPTION_NAMES,
}
PATH_NAMES = tuple(name for name, spec in SHARED_OPTIONS.items() if spec.is_path)
# The defaults that each value of `encoder.preset` replaces.
PRESETS: dict[str, dict[str, Any]] = {
    "scarf": {
        "encoder.width": 256,
        "encoder.hidden": 256,
        "encoder.min_count": 1,
        "encoder.dropout": 0.0,
        "encoder.rate": 1e-3,
        "encoder.epochs": 200,
        "encoder.patience": 3,
        "scarf.epochs": 1_000,
    }
}
# The head options that a run shares with its control. The control has no penalties.
PROTOCOL_NAMES = ("teacher", "hidden", "epochs", "patience")


def get_preset_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that the `encoder.preset` in `values` replaces."""
    return PRESETS.get(values.get("encoder.preset", ""), {})


def select_key_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `values` that enter a run key: all but those at their `key_default`."""
    return {
        name: value
        for name, value in values.items()
        if name not in SHARED_OPTIONS or value != SHARED_OPTIONS[name].key_default
    }


def is_built_in_source(source: str) -> bool:
    """Return whether `source` names a dataset that is not a file."""
    return source in (SIMULATOR, ROTATED_DIGITS) or source.startswith(
        (SKLEARN_PREFIX, OPENML_PREFIX, IN_MEMORY_PREFIX)
    )
