"""The three executors of a `TaskGraph`. Each yields `StepEvent`s, and none writes the ledger.

- `run_serially` computes the steps in the driver process.
- `run_in_processes` uses worker processes on this machine, which exchange artifacts through the
  disk cache.
- `run_on_cluster` uses a Dask cluster, whose workers need not share a disk with the driver.
"""

import gc
import multiprocessing
import os
import secrets
import signal
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING

import numba
import numpy as np
import torch

from binexp.exceptions import InputError, describe_error
from binexp.fingerprint import compute_package_fingerprint
from binexp.sweep.artifact_store import ArtifactStore, Cache
from binexp.sweep.forkserver import get_process_context
from binexp.sweep.task_graph import Step, StepEvent, TaskGraph
from binexp.sweep.tasks import Task, TaskResult

if TYPE_CHECKING:
    from distributed import Client, Future, Worker

CONNECT_TIMEOUT_SECONDS = 10


def _run_step(step: Step, store: ArtifactStore) -> TaskResult:
    return step.strip_artifact(store.get_or_compute(step.task))


def run_serially(graph: TaskGraph, store: ArtifactStore) -> Generator[StepEvent, None, None]:
    """Compute the steps in this process, and release each result after its last reader."""
    while graph.has_ready_step():
        index = graph.pop_ready_index()
        step = graph.steps[index]
        yield StepEvent(step)
        result = _run_step(step, store)
        graph.finish_step(index, result.error)
        for key in list(store.memory_cache):
            if not graph.has_readers(key):
                del store.memory_cache[key]
        yield StepEvent(step, result)


class WorkerProcess:
    """A process that computes one step at a time.

    A crash fails only that step, whereas it would break an entire `ProcessPoolExecutor`.
    """

    def __init__(self, cache: Cache) -> None:
        self.connection, child_connection = multiprocessing.Pipe()
        self.process = get_process_context().Process(
            target=_serve_steps, args=(child_connection, cache), daemon=True
        )
        self.process.start()
        child_connection.close()

    def send_step(self, step: Step) -> None:
        self.connection.send(step.strip_runs())

    def receive_result(self) -> TaskResult:
        """Wait for the result of the current step. It is an error if the process has exited."""
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self.process.join()
            return TaskResult(
                error=f"the worker process exited with status {self.process.exitcode}"
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def _serve_steps(connection: Connection, cache: Cache) -> None:
    """Compute each step received on `connection` and send back its result, until it closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver handles Ctrl-C and kills its workers
    threading.Thread(target=_exit_with_driver, daemon=True).start()
    # Under a fork server numba creates a named lock, which a killed worker would leak.
    multiprocessing.set_start_method("spawn", force=True)
    gc.freeze()
    store = ArtifactStore(cache)
    while True:
        try:
            step: Step = connection.recv()
        except EOFError:
            return
        # Keep only this step's dependencies, which are often inputs or outputs of the last step.
        required_keys = {dependency.key for dependency in step.task.dependencies}
        store.memory_cache = {
            key: result for key, result in store.memory_cache.items() if key in required_keys
        }
        connection.send(_run_step(step, store))


def _exit_with_driver() -> None:
    driver = multiprocessing.parent_process()
    assert driver is not None
    driver.join()
    os._exit(1)


def run_in_processes(
    graph: TaskGraph, store: ArtifactStore, job_count: int, max_thread_count: int
) -> Generator[StepEvent, None, None]:
    """Compute the steps in at most `job_count` worker processes.

    Concurrent steps use at most `max_thread_count` threads in total; a step that needs more runs
    alone. Closing the generator kills the workers.
    """
    assert store.cache is not None
    idle_workers: list[WorkerProcess] = []
    busy_workers: dict[WorkerProcess, int] = {}  # the index of each worker's step

    def has_capacity(step: Step) -> bool:
        if not busy_workers:
            return True
        busy_thread_count = sum(graph.steps[index].thread_count for index in busy_workers.values())
        has_threads = busy_thread_count + step.thread_count <= max_thread_count
        return has_threads and len(busy_workers) < job_count

    def finish_step(index: int, result: TaskResult) -> StepEvent:
        graph.finish_step(index, result.error)
        return StepEvent(graph.steps[index], result)

    try:
        while graph.has_ready_step() or busy_workers:
            while graph.has_ready_step() and has_capacity(graph.peek_ready_step()):
                index = graph.pop_ready_index()
                step = graph.steps[index]
                yield StepEvent(step)
                if error := graph.get_input_error(step):
                    yield finish_step(index, TaskResult(error=error))
                elif step.is_driver_only:
                    yield finish_step(index, _run_step(step, store))
                    store.memory_cache.clear()
                else:
                    worker = idle_workers.pop() if idle_workers else WorkerProcess(store.cache)
                    busy_workers[worker] = index
                    worker.send_step(step)
            for worker in _wait_for_workers(list(busy_workers)):
                result = worker.receive_result()
                index = busy_workers.pop(worker)
                if worker.process.is_alive():
                    idle_workers.append(worker)
                else:
                    worker.kill()
                yield finish_step(index, result)
    finally:
        for worker in (*idle_workers, *busy_workers):
            worker.kill()


def _wait_for_workers(workers: list[WorkerProcess]) -> list[WorkerProcess]:
    """Block until any of `workers` has sent a result or exited, and return those that have."""
    if not workers:
        return []
    ready_connections = wait([worker.connection for worker in workers])
    return [worker for worker in workers if worker.connection in ready_connections]


@contextmanager
def connect_to_cluster(address: str) -> Iterator["Client"]:
    """Yield a client of the Dask scheduler at `address`.

    Raise `InputError` if it is unreachable, or if a worker could compute different results.
    """
    try:
        import dask
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler requires Dask: pip install distributed") from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    # Datasets are embedded in the graph on purpose: Dask can then restore them if a worker crashes.
    with client, dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
        try:
            mismatches = client.run(_find_mismatch, _get_versions())
        except Exception as error:
            raise InputError(f"a worker cannot run binexp: {describe_error(error)}") from None
        for worker_address, mismatch in mismatches.items():
            if mismatch:
                raise InputError(f"the worker {worker_address} {mismatch}")
        yield client


def run_on_cluster(
    graph: TaskGraph, store: ArtifactStore, client: "Client"
) -> Generator[StepEvent, None, None]:
    """Submit all steps to Dask, which schedules them. Yield an event only when a step ends."""
    from distributed import as_completed

    # Dask reuses results by key, so without this suffix a sweep would receive an earlier sweep's.
    sweep_id = secrets.token_hex(4)
    driver_versions = _get_versions()
    task_futures: dict[str, Future] = {}  # by task key

    def get_future(task: Task) -> "Future":
        """Return the future of a submitted step, or else upload the driver's result of `task`."""
        if task.key not in task_futures:
            result = store.get_or_compute(task)
            dask_key = f"{task.key}-{sweep_id}"
            task_futures[task.key] = client.submit(_return_result, result, key=dask_key)
            store.memory_cache.clear()
        return task_futures[task.key]

    def submit_step(step: Step, priority: int) -> "Future":
        """Submit `step`, and return the future of its result without the artifact."""
        dask_key = f"{step.task.key}-{sweep_id}"
        dependency_futures = [get_future(dependency) for dependency in step.task.dependencies]
        future = client.submit(
            _compute_on_worker,
            step.task,
            driver_versions,
            *dependency_futures,
            key=dask_key,
            priority=priority,
        )
        task_futures[step.task.key] = future
        return client.submit(step.strip_runs().strip_artifact, future, key=f"result-{dask_key}")

    steps_by_future = {}
    for index, step in enumerate(graph.steps):
        if step.is_driver_only:
            graph.release_inputs(step)
            yield StepEvent(step, _run_step(step, store))
        else:
            steps_by_future[submit_step(step, priority=-index)] = step
    task_futures.clear()  # lets Dask release each artifact after its last reader

    for future in as_completed(steps_by_future, loop=client.loop):
        try:
            result = future.result()
        except Exception as error:
            if client.status != "running" or future.cancelled():
                raise ConnectionError("the connection to the Dask scheduler was lost") from None
            result = TaskResult(error=describe_error(error))  # the task crashed on every retry
        step = steps_by_future.pop(future)
        graph.release_inputs(step)
        yield StepEvent(step, result)


def _get_versions() -> dict[str, str]:
    """Return the versions that results depend on, without build tags such as torch's `+cpu`."""
    versions = {
        module.__name__: module.__version__.partition("+")[0] for module in (torch, numba, np)
    }
    return versions | {"binexp": compute_package_fingerprint()}


def _find_mismatch(driver_versions: dict[str, str], dask_worker: "Worker") -> str | None:
    """Return why this worker cannot compute for a driver with `driver_versions`, if it cannot.

    `Client.run` passes the worker to the parameter named `dask_worker`.
    """
    versions = _get_versions()
    if versions["binexp"] != driver_versions["binexp"]:
        return "has different binexp source; install the driver's version there"
    for name, version in versions.items():
        if version != driver_versions[name]:
            return f"has {name} {version}; install the driver's {driver_versions[name]} there"
    thread_count = dask_worker.state.nthreads
    if thread_count > 1:  # tasks set process-wide thread counts
        return f"has {thread_count} Dask threads; start it with --nthreads 1"
    return None


def _compute_on_worker(
    task: Task, driver_versions: dict[str, str], *dependency_results: TaskResult
) -> TaskResult:
    from distributed import get_worker

    # The worker may have joined after `connect_to_cluster` checked the others.
    if mismatch := _find_mismatch(driver_versions, get_worker()):
        return TaskResult(error=f"a worker {mismatch}")
    return task.compute(*dependency_results)


def _return_result(result: TaskResult) -> TaskResult:
    return result
