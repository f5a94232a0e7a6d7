"""How many threads a call on the CPU uses."""

import threading

import pytest

from service.errors import InvalidDescriptorError
from service.kernels import registry, threads


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """Seven cores and no variables."""
    monkeypatch.setattr(threads, "usable_cores", lambda: 7)
    monkeypatch.setattr(threads, "_chosen", None)
    for name in ("LRN_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    threads.default_thread_count.cache_clear()
    yield
    threads.default_thread_count.cache_clear()


@pytest.mark.parametrize(
    ("ours", "openmp", "expected"),
    [("", "", 7), ("3", "5", 3), ("", "5", 5), ("", " 4, 2", 4), ("", "0", 7), ("", "many", 7)],
)
def test_the_variables_and_their_order(monkeypatch, ours, openmp, expected):
    monkeypatch.setenv("LRN_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert threads.thread_count() == expected


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "true"])
def test_a_bad_count_is_refused_by_name(monkeypatch, value):
    monkeypatch.setenv("LRN_THREADS", value)
    with pytest.raises(InvalidDescriptorError, match="LRN_THREADS: expected a whole number"):
        threads.thread_count()


def test_the_flag_wins_over_the_variable(monkeypatch):
    monkeypatch.setenv("LRN_THREADS", "3")
    threads.set_thread_count(5)
    assert threads.thread_count() == 5
    threads.set_thread_count(None)
    assert threads.thread_count() == 3


def test_a_call_bound_only_lowers_the_count_and_only_in_its_own_thread():
    seen = []
    with threads.limit_threads(2), threads.limit_threads(9):
        other = threading.Thread(target=lambda: seen.append(threads.thread_count()))
        other.start()
        other.join()
        assert threads.thread_count() == 2
    assert seen == [threads.thread_count()] == [7]


def test_a_bad_count_does_not_send_the_work_to_a_slower_back_end(monkeypatch):
    monkeypatch.setenv("LRN_THREADS", "two")
    monkeypatch.setattr(registry, "_loaded", {})
    with pytest.raises(InvalidDescriptorError, match="LRN_THREADS"):
        registry.choose("auto")
