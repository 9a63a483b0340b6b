"""Throttling of the OpenMP spin-wait."""

import itertools
import math
import os
import threading

import psutil
import pytest
import threadpoolctl

from binexp.sweep import resources
from binexp.sweep.resources import ComputeConfig

HAS_GNU_OPENMP = any(pool["prefix"] == "libgomp" for pool in threadpoolctl.threadpool_info())


def list_thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.skipif(
    not HAS_GNU_OPENMP or os.cpu_count() == 1, reason="needs GNU OpenMP and two CPUs"
)
@pytest.mark.parametrize(
    ("queued_seconds_per_poll", "is_throttled"), [(0, False), (1, True), (math.nan, True)]
)
def test_idle_pool_starts_only_under_contention(monkeypatch, queued_seconds_per_poll, is_throttled):
    poll_counter = itertools.count()
    has_polled_twice = threading.Event()

    def read_queued_seconds():
        poll_count = next(poll_counter)
        if poll_count == 2:
            has_polled_twice.set()
        return poll_count * queued_seconds_per_poll

    with ComputeConfig(2, "cpu").activate():  # starts the pools that outlive a task
        pass
    monkeypatch.setattr(resources, "_read_queued_seconds", read_queued_seconds)
    monkeypatch.setattr(resources, "_last_contention_time", -math.inf)
    initial_thread_ids = list_thread_ids()

    with ComputeConfig(2, "cpu").activate():
        assert has_polled_twice.wait(timeout=60)
        added_thread_count = len(list_thread_ids() - initial_thread_ids)

    assert (added_thread_count >= os.cpu_count()) == is_throttled


def test_queued_seconds_sum_over_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "THREADS_DIRECTORY", tmp_path)
    assert math.isnan(resources._read_queued_seconds())

    for thread_id in (1, 2):
        (tmp_path / str(thread_id)).mkdir()
        (tmp_path / str(thread_id) / "schedstat").write_text(f"9 {thread_id}000000000 7\n")
    assert resources._read_queued_seconds() == 3
