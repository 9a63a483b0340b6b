"""Content-addressed tasks: a stage's function, its arguments and the tasks that it depends on."""

import logging
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from binexp.core.device import describe_processor, use_torch_defaults
from binexp.core.serialization import Artifact
from binexp.exceptions import describe_error
from binexp.fingerprint import PLANNERS, compute_fingerprint, get_reference
from binexp.metrics.diagnostics import MetricSet
from binexp.sweep.resources import ComputeConfig
from binexp.utils.hashing import compute_digest
from binexp.utils.trees import map_leaves

ValueT = TypeVar("ValueT")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class TaskResult(Generic[ValueT], Artifact):
    """The value or the error of a task, with its timings.

    Attributes
    ----------
    value
        What the task's function returned. None after an error, or if an executor removed it.
    seconds
        The duration of the task and of all its dependencies, by stage.
    metric_sets
        The values of the task's `metric_tasks`.
    error
        The error message of the task, or of a dependency that failed.
    processors
        The names of the processors that computed the task and its dependencies.
    """

    value: ValueT | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    metric_sets: list[MetricSet] = field(default_factory=list)
    error: str | None = None
    processors: list[str] = field(default_factory=list)

    def get_value(self) -> ValueT:
        """Return `value`. The caller must know that the task succeeded."""
        assert self.value is not None, self.error
        return self.value


@dataclass(frozen=True, eq=False)
class Task(Generic[ValueT]):
    """The call `function(*arguments, *input_values)`, identified by `key`.

    Attributes
    ----------
    stage
        The name under which the task is timed and cached, such as "encoder".
    label
        The text that distinguishes it from other tasks of its stage in the progress output.
    function
        A module-level function, so that it can be pickled for a worker.
    arguments
        JSON values, option dataclasses, and lists and dicts of them.
    inputs
        The tasks whose values are passed after `arguments`.
    identity
        Replaces `arguments` in `key` if they contain file paths.
    is_cacheable
        Whether the result is saved to the disk cache.
    metric_tasks
        Tasks that each return a `MetricSet` for the result's `metric_sets`.
    requested_config
        The thread count and device. By default they are inherited from `inputs`.
    """

    stage: str
    label: str
    function: Callable[..., ValueT]
    arguments: tuple[Any, ...] = ()
    inputs: tuple["Task", ...] = ()
    identity: Any = None
    is_cacheable: bool = True
    metric_tasks: tuple["Task", ...] = ()
    requested_config: ComputeConfig | None = None

    @property
    def dependencies(self) -> tuple["Task", ...]:
        return self.inputs + self.metric_tasks

    @cached_property
    def compute_config(self) -> ComputeConfig | None:
        """The requested or inherited config. None for the data tasks, which the driver runs."""
        inherited_configs = (task.compute_config for task in self.inputs if task.compute_config)
        return self.requested_config or next(inherited_configs, None)

    @cached_property
    def modules(self) -> tuple[str, ...]:
        """The modules whose code determines the result, including those of the dependencies."""
        definitions = [self.function, use_torch_defaults, *_find_dataclasses(list(self.arguments))]
        modules = {*map(get_reference, definitions), *PLANNERS}
        for dependency in self.dependencies:
            modules.update(dependency.modules)
        return tuple(sorted(modules))

    @cached_property
    def code_version(self) -> str:
        """The driver's fingerprint of `modules`: a cached property is pickled with the task."""
        return compute_fingerprint(self.modules)

    @cached_property
    def key(self) -> str:
        """The stage, then a digest of everything that determines the result."""
        digest = compute_digest(
            self.function.__name__,
            self.identity or _convert_to_json(list(self.arguments)),
            [dependency.key for dependency in self.dependencies],
            _convert_to_json(self.requested_config),
            self.code_version,
        )
        return f"{self.stage}-{digest}"

    def compute(self, *dependency_results: TaskResult) -> TaskResult[ValueT]:
        """Call `function`, with one element of `dependency_results` for each of `dependencies`.

        An exception becomes the result's `error`, so that it fails only the dependent runs.
        """
        seconds: dict[str, float] = {}
        processors: set[str] = set()
        for result in dependency_results:
            seconds.update(result.seconds)
            processors.update(result.processors)
        if errors := [result.error for result in dependency_results if result.error]:
            return TaskResult(seconds=seconds, error=errors[0])
        if self.code_version != compute_fingerprint(self.modules):
            return TaskResult(
                error="a worker and the driver imported different binexp source; restart both"
            )
        if self.compute_config:
            processors.add(describe_processor(self.compute_config.device))

        dependency_values: list[Any] = [result.value for result in dependency_results]
        input_count = len(self.inputs)
        value = None
        error_message = None
        started_at = time.perf_counter()
        try:
            with self.compute_config.activate() if self.compute_config else nullcontext():
                value = self.function(*self.arguments, *dependency_values[:input_count])
        except Exception as error:
            logger.debug("%s failed", self.key, exc_info=True)
            error_message = describe_error(error)
        seconds[self.stage] = round(time.perf_counter() - started_at, 3)
        return TaskResult(
            value=value,
            seconds=seconds,
            metric_sets=dependency_values[input_count:],
            error=error_message,
            processors=sorted(processors),
        )


def _find_dataclasses(tree: Any) -> set[type]:
    """Return the classes of all dataclass instances in `tree`."""
    classes: set[type] = set()
    map_leaves(
        lambda leaf: leaf, tree, build_dataclass=lambda instance, _: classes.add(type(instance))
    )
    return classes


def _convert_to_json(tree: Any) -> Any:
    """Return `tree` with each dataclass instance replaced by `[class name, field values]`."""
    return map_leaves(
        lambda leaf: leaf,
        tree,
        build_dataclass=lambda instance, field_values: [type(instance).__name__, field_values],
    )
