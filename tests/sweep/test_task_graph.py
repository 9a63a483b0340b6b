"""The order of execution, the release of results and the propagation of errors."""

from binexp.sweep.task_graph import Step, TaskGraph
from binexp.sweep.tasks import Task


def make_task(name, *inputs):
    task = Task(stage=name, label=name, function=print, inputs=inputs)
    vars(task)["key"] = name  # preset the cached property, to skip fingerprinting
    return task


def make_graph(*tasks):
    return TaskGraph([Step(task, is_cached=False) for task in tasks])


def test_graph_starts_ready_step_with_lowest_index_first():
    first = make_task("first")
    graph = make_graph(first, make_task("dependent", first), make_task("independent"))
    start_order = []
    while graph.has_ready_step():
        index = graph.pop_ready_index()
        start_order.append(index)
        graph.finish_step(index, error=None)
    assert start_order == [0, 1, 2]


def test_graph_requires_cached_input_until_last_reader_finishes():
    cached = make_task("cached")
    graph = make_graph(make_task("first", cached), make_task("second", cached))
    graph.finish_step(graph.pop_ready_index(), error=None)
    assert graph.get_required_keys() == {"cached"}
    graph.finish_step(graph.pop_ready_index(), error=None)
    assert graph.get_required_keys() == set()


def test_step_waits_for_all_inputs_and_inherits_earliest_error():
    left = make_task("left")
    right = make_task("right")
    graph = make_graph(left, right, make_task("dependent", left, right))
    assert [graph.pop_ready_index(), graph.pop_ready_index()] == [0, 1]
    graph.finish_step(1, error="right failed")
    assert not graph.has_ready_step()
    graph.finish_step(0, error="left failed")
    assert graph.get_input_error(graph.peek_ready_step()) == "right failed"
