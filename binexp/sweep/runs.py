"""Resolution of a config to a run: the options that apply to it, and the tasks that compute it.

The main tasks of a run with a code are

    data -> [pretraining] -> encoder -> dense -> binarizer -> code -> heads

A baseline run has the task "baseline" after "dense". With user vectors, "vectors" replaces
"encoder". The last task of a run also depends on its metric tasks.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from binexp.binarizers import BINARIZERS, make_binarizer
from binexp.binarizers.base import Binarizer
from binexp.binarizers.trainable import check_encoder_not_required
from binexp.encoders.config import EncoderConfig, make_encoder_config
from binexp.encoders.embedding import get_encoder_metrics, make_user_embedding
from binexp.encoders.model import train_encoder
from binexp.encoders.scarf import pretrain_encoder
from binexp.exceptions import InputError, make_unknown_name_error
from binexp.fields import build_options, get_option_specs, options_to_dict
from binexp.fingerprint import compute_fingerprint
from binexp.heads.baseline import fit_baseline, score_baseline
from binexp.heads.training import score_heads
from binexp.metrics.diagnostics import MetricSet, compute_bit_statistics
from binexp.options import (
    BASELINE,
    CONTROL,
    ENCODER_PREFIX,
    HOLDOUT,
    PROTOCOL_NAMES,
    CodeOptions,
    HeadOptions,
    ModelOptions,
    RetrievalOptions,
    get_preset_defaults,
    select_key_options,
)
from binexp.records import OptionValues
from binexp.stages.binarization import (
    encode_embedding,
    fit_binarizer,
    fit_jointly,
    get_binarizer_model,
    truncate_model,
)
from binexp.stages.diagnostics import measure_explained_variance, score_soft_code
from binexp.stages.retrieval import find_ground_truth, score_code_search, score_float_search
from binexp.sweep.datasets import DatasetHandle
from binexp.sweep.grid import Config
from binexp.sweep.resources import ComputeConfig
from binexp.sweep.tasks import Task
from binexp.utils.hashing import compute_digest

# Control runs, by the key of their baseline followed by the values of `PROTOCOL_NAMES`.
ControlCache = dict[tuple[Any, ...], "Run"]


@dataclass(frozen=True, kw_only=True)
class RunTasks:
    """The tasks from a run's dataset to its codes."""

    encoder_config: EncoderConfig | None  # None for user vectors
    embedding: Task
    baseline_predictions: Task
    ground_truth: Task | None  # the exact neighbors; None without retrieval
    binarizer_model: Task | None = None  # None for a baseline
    codes: Task | None = None  # None for a baseline


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    """One combination of dataset, options and seed, before it is computed.

    Attributes
    ----------
    non_data_options
        The options that apply to the run, except those of `dataset`.
    changed_option_names
        The method-specific options that differ from their defaults. They are recorded because
        reports cannot import the methods, which import torch.
    metric_tasks
        The tasks whose metrics are recorded with the scores of the heads.
    head_options
        None for a baseline, and for a dataset without outcomes.
    baseline
        The run of method `dense` with the same embedding. None for a baseline.
    control
        The run of method `float` with the same head protocol, if it can differ from `baseline`.
    """

    dataset: DatasetHandle
    non_data_options: OptionValues
    changed_option_names: tuple[str, ...]
    tasks: RunTasks
    metric_tasks: list[Task[MetricSet]]
    head_options: HeadOptions | None = None
    baseline: "Run | None" = None
    control: "Run | None" = None

    @cached_property
    def key(self) -> str:
        """A digest of the dataset and the options. The ledger identifies repeats by it."""
        return compute_digest(self.dataset.identity | select_key_options(self.non_data_options))

    @property
    def options(self) -> OptionValues:
        return self.dataset.options | self.non_data_options

    @property
    def seed(self) -> int:
        return self.non_data_options["seed"]

    @cached_property
    def modules(self) -> tuple[str, ...]:
        """The modules of its tasks and of its baseline, whose score is the divisor of `kept`."""
        baseline_modules = self.baseline.modules if self.baseline else ()
        return tuple(sorted({*make_scoring_task([self]).modules, *baseline_modules}))

    @property
    def code_version(self) -> str:
        return compute_fingerprint(self.modules)


def build_code_options(config: Config) -> CodeOptions:
    """Return the `CodeOptions` in `config`. Raise `InputError` if the method is unknown."""
    options = build_options(CodeOptions, config)
    if options.method != BASELINE and options.method not in BINARIZERS:
        raise make_unknown_name_error("method", options.method, [BASELINE, *BINARIZERS])
    return options


def get_embedding_dimension(encoder_config: EncoderConfig | None, dataset: DatasetHandle) -> int:
    """Return the output dimension of the encoder or, without one, that of the user's vectors."""
    if encoder_config:
        return encoder_config.dimension
    return dataset.info["vector_width"] or 0


def resolve_run(
    config: Config,
    dataset: DatasetHandle,
    compute_config: ComputeConfig,
    control_cache: ControlCache | None = None,
) -> Run:
    """Return the run of `config`, with its baseline and, if it needs one, its control.

    Parameters
    ----------
    config
        The options. Those that do not apply to the run are ignored.
    dataset
        The dataset that the data options in `config` describe.
    compute_config
        The thread count and the device of the run's tasks.
    control_cache
        A dict shared by the calls for one grid, so that each control is built once.

    Raises
    ------
    InfeasibleConfigError
        If the method does not support the bit count, or the embedder cannot meet the budget.
    InputError
        If an option conflicts with the dataset.
    """
    code_options = build_code_options(config)
    baseline = _make_baseline_run(config, code_options.seed, dataset, compute_config)
    if code_options.method == BASELINE:
        return baseline
    run = _make_code_run(config, code_options.method, baseline)
    if code_options.method == CONTROL or not _needs_control(run):
        return run

    if control_cache is None:
        control_cache = {}
    protocol = {name: getattr(run.head_options, name) for name in PROTOCOL_NAMES}
    control_key = (baseline.key, *protocol.values())
    if control_key not in control_cache:
        control_cache[control_key] = _make_code_run(protocol, CONTROL, baseline)
    return replace(run, control=control_cache[control_key])


def make_scoring_task(runs: list[Run]) -> Task:
    """Return the last task of `runs`, which share their codes. It returns a result for each run."""
    first_run = runs[0]
    tasks = first_run.tasks
    if tasks.codes is None:
        return Task(
            stage="baseline",
            label=f"seed {first_run.seed}",
            function=score_baseline,
            inputs=(first_run.dataset.task, tasks.baseline_predictions),
            is_cacheable=False,
            metric_tasks=tuple(first_run.metric_tasks),
        )
    head_options = [run.head_options or HeadOptions() for run in runs]
    return Task(
        stage="heads",
        label=f"{len(runs)} on {tasks.codes.label}",
        function=score_heads,
        arguments=(head_options, first_run.seed),
        inputs=(first_run.dataset.task, tasks.codes, tasks.baseline_predictions),
        is_cacheable=False,
        metric_tasks=tuple(first_run.metric_tasks),
    )


def _make_baseline_run(
    config: Config, seed: int, dataset: DatasetHandle, compute_config: ComputeConfig
) -> Run:
    options: OptionValues = {"method": BASELINE, "seed": seed}
    changed_option_names: tuple[str, ...] = ()
    metric_tasks = []

    encoder_config = _resolve_encoder_config(config, dataset)
    embedding = _make_embedding_task(encoder_config, seed, dataset, compute_config)
    if encoder_config:
        component_options, changed_option_names = _collect_method_options(
            encoder_config.components, get_preset_defaults(config)
        )
        options |= options_to_dict(encoder_config.model_options)
        options |= options_to_dict(encoder_config.options, ENCODER_PREFIX)
        options |= component_options
        metric_tasks.append(_make_size_task(embedding))

    ground_truth = None
    retrieval_options = build_options(RetrievalOptions, config)
    has_retrieval = retrieval_options.retrieval
    if has_retrieval is None:
        has_retrieval = encoder_config is None
    if has_retrieval:
        options |= options_to_dict(retrieval_options) | {"retrieval": True}
        ground_truth = Task(
            stage="neighbours",
            label="",
            function=find_ground_truth,
            arguments=(retrieval_options.max_queries,),
            inputs=(dataset.task, embedding),
        )
        search_task = Task(
            stage="search", label=BASELINE, function=score_float_search, inputs=(ground_truth,)
        )
        metric_tasks.append(search_task)
    elif not dataset.info["outcomes"]:
        raise InputError(
            "there is nothing to score without a target or retrieval; pass --target or --retrieval"
        )

    baseline_predictions = Task(
        stage="dense",
        label=f"seed {seed}",
        function=fit_baseline,
        arguments=(seed,),
        inputs=(dataset.task, embedding),
    )
    tasks = RunTasks(
        encoder_config=encoder_config,
        embedding=embedding,
        baseline_predictions=baseline_predictions,
        ground_truth=ground_truth,
    )
    return Run(
        dataset=dataset,
        non_data_options=options,
        changed_option_names=changed_option_names,
        tasks=tasks,
        metric_tasks=metric_tasks,
    )


def _resolve_encoder_config(config: Config, dataset: DatasetHandle) -> EncoderConfig | None:
    """Return the encoder's config, or None if `dataset` consists of user vectors."""
    if not dataset.info["vector_width"]:
        encoder_config = make_encoder_config(get_preset_defaults(config) | config)
        if encoder_config.components:
            dataset.check_encoder(encoder_config)
        return encoder_config
    changed_options = select_key_options(options_to_dict(build_options(ModelOptions, config)))
    if changed_options:
        name, value = next(iter(changed_options.items()))
        raise InputError(
            f"--{name} {value} configures the encoder, but vectors have none; "
            "pass --as-features to train an encoder on them"
        )
    return None


def _make_embedding_task(
    encoder_config: EncoderConfig | None,
    seed: int,
    dataset: DatasetHandle,
    compute_config: ComputeConfig,
) -> Task:
    if encoder_config is None:
        return Task(
            stage="vectors",
            label="",
            function=make_user_embedding,
            inputs=(dataset.task,),
            is_cacheable=False,
            requested_config=compute_config,
        )
    inputs: list[Task] = [dataset.task]
    if encoder_config.pretraining:
        architecture = encoder_config.architecture
        # Pretraining reads labels only for feature selection. Otherwise it uses the clean dataset,
        # so that runs with different label corruption share one task.
        data_task = dataset.task if architecture.uses_feature_selection else dataset.clean_task
        pretraining_task = Task(
            stage="pretraining",
            label=f"seed {seed}",
            function=pretrain_encoder,
            arguments=(encoder_config.pretraining, architecture, encoder_config.embedder, seed),
            inputs=(data_task,),
            requested_config=compute_config,
        )
        inputs.append(pretraining_task)
    return Task(
        stage="encoder",
        label=", ".join([*encoder_config.components, f"seed {seed}"]),
        function=train_encoder,
        arguments=(encoder_config, seed),
        inputs=tuple(inputs),
        requested_config=compute_config,
    )


def _make_size_task(embedding: Task) -> Task[MetricSet]:
    return Task(
        stage="size", label=embedding.label, function=get_encoder_metrics, inputs=(embedding,)
    )


def _make_code_run(config: Config, method_name: str, baseline: Run) -> Run:
    """Return the run that binarizes the embedding of `baseline` with `method_name`."""
    dataset = baseline.dataset
    has_outcomes = bool(dataset.info["outcomes"])
    dimension = get_embedding_dimension(baseline.tasks.encoder_config, dataset)
    binarizer = make_binarizer(method_name, config, dimension)
    if binarizer.needs_labels and not has_outcomes:
        raise InputError(
            f"{method_name} requires labels, but {dataset.options['data']} has no target"
        )
    default_teacher = "labels" if HOLDOUT in dataset.options else "dense"
    head_options = build_options(HeadOptions, {"teacher": default_teacher} | config)
    tasks = _make_code_tasks(binarizer, method_name, baseline)

    method_options, changed_option_names = _collect_method_options({method_name: binarizer}, {})
    options = baseline.non_data_options | {"method": method_name, "hashes": binarizer.hashes}
    options |= method_options
    if has_outcomes:
        options |= options_to_dict(head_options)
    return Run(
        dataset=dataset,
        non_data_options=options,
        changed_option_names=changed_option_names + baseline.changed_option_names,
        tasks=tasks,
        metric_tasks=_make_code_metric_tasks(binarizer, head_options, tasks, baseline),
        head_options=head_options if has_outcomes else None,
        baseline=baseline,
    )


def _make_code_tasks(binarizer: Binarizer, method_name: str, baseline: Run) -> RunTasks:
    """Return the tasks of `baseline`, extended to fit `binarizer` and to encode all rows."""
    encoder_config = baseline.tasks.encoder_config
    if encoder_config is None:
        check_encoder_not_required(binarizer, method_name)
    label = f"{method_name}, {binarizer.hashes:,} bits"
    embedding = baseline.tasks.embedding
    fit_inputs = (baseline.dataset.task, embedding, baseline.tasks.baseline_predictions)
    binarizer_model: Task
    if binarizer.trains_encoder:
        embedding = Task(
            stage="joint",
            label=label,
            function=fit_jointly,
            arguments=(binarizer, encoder_config, baseline.seed),
            inputs=fit_inputs,
        )
        binarizer_model = Task(
            stage="binarizer", label=label, function=get_binarizer_model, inputs=(embedding,)
        )
    elif shared_config := binarizer.get_shared_fit_config():
        # One fit serves all bit counts, each of which uses a prefix of its bits.
        shared_model = Task(
            stage="binarizer",
            label=method_name,
            function=fit_binarizer,
            arguments=(shared_config, baseline.seed),
            inputs=fit_inputs,
        )
        binarizer_model = Task(
            stage="prefix",
            label=label,
            function=truncate_model,
            arguments=(binarizer.hashes,),
            inputs=(shared_model,),
        )
    else:
        binarizer_model = Task(
            stage="binarizer",
            label=label,
            function=fit_binarizer,
            arguments=(binarizer, baseline.seed),
            inputs=fit_inputs,
        )
    codes = Task(
        stage="code", label=label, function=encode_embedding, inputs=(binarizer_model, embedding)
    )
    return replace(
        baseline.tasks, embedding=embedding, binarizer_model=binarizer_model, codes=codes
    )


def _make_code_metric_tasks(
    binarizer: Binarizer, head_options: HeadOptions, tasks: RunTasks, baseline: Run
) -> list[Task[MetricSet]]:
    assert tasks.binarizer_model is not None
    assert tasks.codes is not None
    data_task = baseline.dataset.task
    label = tasks.codes.label
    model_inputs = (tasks.binarizer_model, tasks.codes, tasks.embedding)

    metric_tasks = [_make_size_task(baseline.tasks.embedding)] if tasks.encoder_config else []
    bits_task = Task(
        stage="bits", label=label, function=compute_bit_statistics, inputs=(data_task, tasks.codes)
    )
    variance_task = Task(
        stage="variance",
        label=label,
        function=measure_explained_variance,
        inputs=(data_task, tasks.codes, tasks.embedding),
    )
    metric_tasks += [bits_task, variance_task]
    if binarizer.has_soft_codes:
        soft_head_options = HeadOptions(teacher=head_options.teacher, hidden=head_options.hidden)
        soft_task = Task(
            stage="soft",
            label=label,
            function=score_soft_code,
            arguments=(soft_head_options, baseline.seed),
            inputs=(data_task, *model_inputs, tasks.baseline_predictions),
        )
        metric_tasks.append(soft_task)
    if tasks.ground_truth:
        search_task = Task(
            stage="search",
            label=label,
            function=score_code_search,
            inputs=(data_task, tasks.ground_truth, *model_inputs),
        )
        metric_tasks.append(search_task)
    return metric_tasks


def _needs_control(run: Run) -> bool:
    """Return whether a head on the unquantized embedding can differ from the baseline of `run`."""
    head_options = run.head_options
    if head_options is None:
        return False
    encoder_config = run.tasks.encoder_config
    if encoder_config and not encoder_config.objective.has_linear_logits:
        return True
    has_user_baseline = "baseline" in run.dataset.options
    return has_user_baseline or head_options.teacher == "labels" or head_options.hidden is not None


def _collect_method_options(
    methods: dict[str, Any], preset_defaults: OptionValues
) -> tuple[OptionValues, tuple[str, ...]]:
    """Return the options of `methods`, and the names of those that differ from their defaults.

    `methods` are binarizers or encoder components, by name. `preset_defaults` take precedence
    over the declared defaults.
    """
    options: OptionValues = {}
    defaults: OptionValues = {}
    for method_name, method in methods.items():
        prefix = f"{method_name}."
        options |= options_to_dict(method, prefix)
        for name, option in get_option_specs(type(method), prefix).items():
            defaults[name] = preset_defaults.get(name, option.default)
    changed_names = tuple(name for name, value in options.items() if value != defaults[name])
    return options, changed_names
