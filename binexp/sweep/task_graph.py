"""The steps of a plan: their order, their dependencies and their state during execution."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter

from binexp.codes.simd import LANE_COUNT
from binexp.sweep.artifact_store import Cache
from binexp.sweep.runs import Run, make_scoring_task
from binexp.sweep.tasks import Task, TaskResult


@dataclass(frozen=True)
class Step:
    """A task in a plan.

    Attributes
    ----------
    is_cached
        Whether the disk cache had the result during planning.
    runs
        The runs that the task scores. They are not sent to workers.
    is_scoring
        Whether the task scores runs. Unlike `runs`, this is sent to workers.
    """

    task: Task
    is_cached: bool
    runs: list[Run] = field(default_factory=list)
    is_scoring: bool = False

    @property
    def thread_count(self) -> int:
        return self.task.compute_config.thread_count if self.task.compute_config else 0

    @property
    def is_driver_only(self) -> bool:
        """Whether it loads a dataset, whose files only the driver is known to have."""
        return self.task.compute_config is None

    def strip_runs(self) -> "Step":
        """Return the copy that is pickled for a worker."""
        return replace(self, runs=[])

    def strip_artifact(self, result: TaskResult) -> TaskResult:
        """Return `result` without its value, unless that is the scores that the driver records."""
        return result if self.is_scoring else replace(result, value=None)


@dataclass(frozen=True)
class StepEvent:
    """The start of `step` if `result` is None, and otherwise its end."""

    step: Step
    result: TaskResult | None = None


def make_steps(runs: Iterable[Run], cache: Cache | None) -> list[Step]:
    """Return the steps of `runs` in topological order, without the dependencies of cached ones."""
    steps: list[Step] = []
    visited_keys: set[str] = set()

    def add_dependencies(parent_task: Task) -> None:
        for task in parent_task.dependencies:
            if task.key in visited_keys:
                continue
            visited_keys.add(task.key)
            is_cached = bool(task.is_cacheable and cache and cache.has_entry(task.key))
            if not is_cached:
                add_dependencies(task)
            steps.append(Step(task, is_cached))

    for batch in _batch_runs(runs):
        scoring_task = make_scoring_task(batch)
        add_dependencies(scoring_task)
        steps.append(Step(scoring_task, is_cached=False, runs=batch, is_scoring=True))
    return steps


def _batch_runs(runs: Iterable[Run]) -> Iterator[list[Run]]:
    """Yield the batches of runs whose heads train in one task.

    Heads with the same codes and teacher train one in each SIMD lane, except that a head with an
    explicit hidden layer trains alone. Batches are ordered by embedding and then by codes, so that
    each artifact can be released early.
    """
    groups_by_baseline: dict[str, dict[object, list[Run]]] = {}
    for run in runs:
        baseline_key = (run.baseline or run).key
        input_task = run.tasks.codes or run.tasks.baseline_predictions
        head_options = run.head_options
        protocol = (head_options.teacher, head_options.hidden) if head_options else None
        groups = groups_by_baseline.setdefault(baseline_key, {})
        groups.setdefault((input_task.key, protocol), []).append(run)
    for groups in groups_by_baseline.values():
        for group in groups.values():
            head_options = group[0].head_options
            batch_size = 1 if head_options and head_options.hidden else LANE_COUNT
            for start in range(0, len(group), batch_size):
                yield group[start : start + batch_size]


class TaskGraph:
    """Tracks which steps are ready, and which results an unfinished step still reads.

    Parameters
    ----------
    steps
        In topological order. The ready step with the lowest index starts first, so that few
        results wait in memory. A dependency that is not among `steps` is already cached.
    """

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps
        self._reader_counts = Counter(task.key for step in steps for task in step.task.dependencies)
        self._errors: dict[str, str] = {}  # by task key, in order of completion
        self._ready_heap: list[int] = []
        self._sorter: TopologicalSorter[int] = TopologicalSorter()
        indices: dict[str, int] = {}  # by task key
        for index, step in enumerate(steps):
            dependency_indices = [
                indices[task.key] for task in step.task.dependencies if task.key in indices
            ]
            self._sorter.add(index, *dependency_indices)
            indices.setdefault(step.task.key, index)
        self._sorter.prepare()
        self._push_ready_steps()

    def has_ready_step(self) -> bool:
        return bool(self._ready_heap)

    def peek_ready_step(self) -> Step:
        """Return the step whose index `pop_ready_index` returns next."""
        return self.steps[self._ready_heap[0]]

    def pop_ready_index(self) -> int:
        return heapq.heappop(self._ready_heap)

    def finish_step(self, index: int, error: str | None) -> None:
        """Release the inputs of `steps[index]`, and unblock the steps that depend on it."""
        step = self.steps[index]
        self.release_inputs(step)
        if error and self.has_readers(step.task.key):
            self._errors.setdefault(step.task.key, error)
        self._sorter.done(index)
        self._push_ready_steps()

    def release_inputs(self, step: Step) -> None:
        """Record that `step` has read its inputs. An external scheduler calls only this."""
        self._reader_counts.subtract(task.key for task in step.task.dependencies)

    def has_readers(self, key: str) -> bool:
        """Return whether an unfinished step reads the result of the task `key`."""
        return self._reader_counts[key] > 0

    def get_required_keys(self) -> set[str]:
        """Return the keys of all results that an unfinished step reads."""
        return set(filter(self.has_readers, self._reader_counts))

    def get_input_error(self, step: Step) -> str | None:
        """Return the error of the dependency of `step` that failed first, if any."""
        input_keys = {task.key for task in step.task.dependencies}
        return next((error for key, error in self._errors.items() if key in input_keys), None)

    def _push_ready_steps(self) -> None:
        for index in self._sorter.get_ready():
            heapq.heappush(self._ready_heap, index)
