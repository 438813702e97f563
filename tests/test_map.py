import itertools
import operator
import threading

import pytest
from support import all_free, echo, wait_for

import ebbtide


def test_order_and_several_iterables(client):
    assert list(client.map(echo, range(200_000))) == list(range(200_000))
    assert list(client.map(operator.mul, [1, 2, 3], itertools.count(2))) == [2, 6, 12]
    assert list(client.map(echo, [(1, 2)])) == [(1, 2)]
    assert list(client.map(echo, [])) == []


def test_it_is_eager(client, gate):
    results = client.map(gate.note, range(20))
    gate.wait_for(20)
    assert list(results) == list(range(20))


def test_a_buffer_bounds_how_far_it_reads_ahead(client):
    source = itertools.count()
    results = client.map(echo, source, buffersize=100)
    assert list(itertools.islice(results, 1000)) == list(range(1000))
    assert next(source) <= 1100


def test_errors_stay_with_their_items(client):
    def tricky(n):
        return threading.Lock() if n == 7000 else 1 // (n - 5000)

    items = [threading.Lock() if n == 3000 else n for n in range(10_000)]
    results = list(client.map(tricky, items, return_exceptions=True))
    errors = {n: type(r) for n, r in enumerate(results) if isinstance(r, Exception)}
    assert errors == {3000: TypeError, 5000: ZeroDivisionError, 7000: TypeError}
    results = client.map(tricky, range(10_000))
    assert len(list(itertools.islice(results, 5000))) == 5000
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize("retries", [0, 2])
def test_a_crash_is_charged_to_its_item_alone(client, gate, retries):
    def work(n):
        return gate.crash(n) if n == 4000 else n

    results = list(client.options(retries=retries).map(work, range(8000), return_exceptions=True))
    assert isinstance(results.pop(4000), ebbtide.WorkerLost)
    assert results == [*range(4000), *range(4001, 8000)]
    assert len(gate.starts) == retries + 1


def test_a_timeout_is_for_each_item(client, gate):
    def work(n):
        return gate.hold(n) if n == 4000 else n

    results = list(client.options(timeout=0.5).map(work, range(8000), return_exceptions=True))
    assert isinstance(results.pop(4000), ebbtide.TaskTimeout)
    assert results == [*range(4000), *range(4001, 8000)]
    assert len(gate.starts) == 1


def test_slow_items_in_one_chunk_run_side_by_side(client, gate):
    results = client.map(lambda n: gate.hold(n) if n in (5000, 5001) else n, range(10_000))
    gate.wait_for(2)
    gate.open()
    assert list(results) == list(range(10_000))
    assert gate.names == ["5000", "5001"]


def test_large_items_and_futures_as_items(client):
    items = [b"x"] * 100 + [b"x" * 1_000_000, client.submit(bytes, 7)] + [b"x"] * 100
    assert list(client.map(len, items)) == [1] * 100 + [1_000_000, 7] + [1] * 100


def test_a_timeout_of_the_whole_map_cancels_the_rest(client, gate):
    results = client.map(gate.hold, range(50), timeout=0.05)
    with pytest.raises(TimeoutError):
        next(results)
    wait_for(lambda: not client.status().waiting)
    gate.open()
    wait_for(lambda: all_free(client))
    assert len(gate.starts) <= 2


def test_progress_bar(client, capsys):
    assert sum(client.map(echo, range(1000), progress="adding")) == 499_500
    assert "adding: 100%" in capsys.readouterr().err


def test_bad_sizes(client):
    with pytest.raises(ValueError, match="buffersize"):
        client.map(echo, [1], buffersize=0)


def test_objects_that_are_reused_are_fixed_item_by_item(client):
    def refilled():
        buffer = [0]
        for buffer[0] in range(3000):
            yield buffer

    def refill(n, buffer=[0]):  # noqa: B006
        buffer[0] = n
        return buffer

    assert list(client.map(sum, refilled())) == list(range(3000))
    assert list(client.map(refill, range(3000))) == [[n] for n in range(3000)]
    assert list(client.map(list.pop, [[1]] * 3000)) == [1] * 3000


def test_an_item_that_cannot_be_unpickled_fails_alone(client):
    class Bomb:
        def __reduce__(self):
            return int, ("boom",)

    items = [Bomb() if n == 1500 else n for n in range(3000)]
    results = client.map(lambda n: Bomb() if n == 2500 else n, items, return_exceptions=True)
    assert [n for n, result in enumerate(results) if result != n] == [1500, 2500]


def test_a_lazy_input_that_raises_does_so_after_its_results(client):
    results = client.map(echo, (1 // (10 - n) for n in range(20)), buffersize=8)
    assert len(list(itertools.islice(results, 10))) == 10
    with pytest.raises(ZeroDivisionError):
        next(results)
