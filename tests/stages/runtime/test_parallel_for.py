"""The parallel loop, on the thread pool and on torch's OpenMP threads."""

import pytest
import torch

from spikeline.stages.runtime import openmp, threads


@pytest.fixture(params=["thread pool", "openmp", "torch without openmp"])
def parallel_for(request, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(threads, "get_thread_count", lambda: 3)
    if request.param == "torch without openmp":
        monkeypatch.setattr(openmp, "_gomp_parallel", None)
    return threads.parallel_for if request.param == "thread pool" else openmp.parallel_for


@pytest.mark.parametrize("item_count", [1, 2, 100])
def test_each_index_is_visited_once(parallel_for, item_count):
    visited = []
    parallel_for(lambda indices, start, stop: indices.extend(range(start, stop)), item_count, visited)
    assert sorted(visited) == list(range(item_count))


def test_exception_in_the_last_partition_is_propagated(parallel_for):
    with pytest.raises(ZeroDivisionError):
        parallel_for(lambda start, stop: 1 / (stop - 9), 9)
