"""joblib and scikit-learn on a cluster."""

import functools
import itertools
import multiprocessing
import os
import random
import signal
import threading
import weakref

import joblib
import numpy
import pytest
from joblib import Parallel, delayed
from support import alive, all_free, echo, run_script, start_script, wait_for, where

import ebbtide
from ebbtide.joblib import backend

LARGE = 200_000  # As floats, over joblib's `max_nbytes`.


@pytest.fixture(autouse=True)
def no_thread_outlives_its_call():
    yield
    wait_for(lambda: not any("joblib" in thread.name for thread in threading.enumerate()))


@pytest.fixture
def on_cluster(client):
    with backend(client):
        yield


@pytest.fixture
def puts(monkeypatch):
    """A weak reference to each value that has been shared."""
    made, put = [], ebbtide.Client.put

    def noting(client, value):
        made.append(weakref.ref(shared := put(client, value)))
        return shared

    monkeypatch.setattr(ebbtide.Client, "put", noting)
    return made


def each(fn, items, **options):
    return Parallel(**options)(delayed(fn)(item) for item in items)


def have_ended(gate):
    return wait_for(lambda: not any(alive(pid) for _, _, pid in gate.starts))


def test_a_grid_search_scores_as_it_does_alone(client):
    from sklearn.datasets import load_iris
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import GridSearchCV

    def scores(n_jobs):
        forest = RandomForestClassifier(4, random_state=0, n_jobs=n_jobs)
        search = GridSearchCV(forest, {"max_depth": [1, 3]}, cv=2, n_jobs=n_jobs)
        return list(search.fit(*load_iris(return_X_y=True)).cv_results_["mean_test_score"])

    alone = scores(1)
    with backend(client):
        assert scores(-1) == alone


@pytest.mark.parametrize("n_jobs", [None, -1, -2, 3])
def test_results_come_in_order_from_workers(on_cluster, n_jobs):
    results = each(lambda n: (n, where()), range(3000), n_jobs=n_jobs)
    assert [n for n, _ in results] == list(range(3000))
    assert each(echo, [], n_jobs=n_jobs) == []


def test_one_job_stays_in_the_caller(on_cluster):
    assert each(lambda _: os.getpid(), [0], n_jobs=1) == [os.getpid()]


def test_the_name_is_registered_and_options_are_honoured(client):
    with joblib.parallel_config("ebbtide", client=client.options(cpu=0.5)):
        assert each(lambda _: ebbtide.context().resources["cpu"], range(2)) == [0.5, 0.5]
    with backend(client.options(gpu=64)), pytest.raises(ebbtide.Unschedulable):
        each(echo, range(9))


def test_a_client_of_its_own_ends_with_the_block(tmp_path):
    source = """
        import joblib, psutil, time, ebbtide.joblib
        calls = [joblib.delayed(lambda: ebbtide.context().attempt)()] * 3
        with joblib.parallel_config("ebbtide"):
            print(joblib.Parallel()(calls))
        print(joblib.Parallel(backend="ebbtide")(calls))
        while psutil.Process().children():
            time.sleep(0.01)
    """
    assert run_script(tmp_path, source) == "[1, 1, 1]\n" * 2


def test_bad_input(client):
    with pytest.raises(TypeError, match=r"must be an ebbtide\.Client"):
        backend("127.0.0.1:7711")
    with backend(client), pytest.raises(ValueError, match="n_jobs must not be 0"):
        each(echo, [1], n_jobs=0)
    with backend(client.options(movable=True)), pytest.raises(TypeError, match="movable"):
        each(echo, [1])


def test_a_missing_extra_is_named(tmp_path):
    source = "import sys; sys.modules['joblib'] = None; import ebbtide.joblib"
    assert "ebbtide's joblib extra" in start_script(tmp_path, source).communicate()[1]


@pytest.mark.parametrize(("nodes", "cpu"), [(3, 1), (1, 6)])
def test_an_empty_cluster_grows_to_its_maximum(start, gate, nodes, cpu):
    _, client = start(max_nodes=nodes, cpu=cpu)
    assert not client.nodes()
    with backend(client):
        results = each(gate.hold, range(8), n_jobs=-1, return_as="generator")
        assert len({node for _, node, _ in gate.wait_for(nodes * cpu)}) == nodes
        assert joblib.effective_n_jobs(-1) == nodes * cpu
        gate.open()
        assert list(results) == list(range(8))


def test_n_jobs_limits_what_runs_at_once(client, gate):
    with backend(client.options(cpu=0.25)):
        results = each(gate.hold, range(8), n_jobs=2, return_as="generator")
        gate.wait_for(2)
        assert client.options(cpu=0.25).submit(echo, "queued behind them").result()
        assert gate.names == ["0", "1"]
        gate.open()
        assert list(results) == list(range(8))


def test_a_large_array_is_sent_once_a_call_and_never_stale(on_cluster, puts):
    array = numpy.zeros(LARGE)
    with Parallel(batch_size=1) as parallel:
        for value in (1, 2):
            array[0] = value
            assert parallel(delayed(numpy.sum)(array) for _ in range(20)) == [value] * 20
            assert len(puts) == value
    wait_for(lambda: not any(shared() for shared in puts), "the copies to be freed")


def test_arrays_are_found_inside_other_objects(on_cluster, puts):
    from scipy import sparse

    array = numpy.ones(LARGE)
    matrix = sparse.csr_array(array[None])
    calls = [
        delayed(lambda: array.sum())(),
        delayed(array.sum)(),
        delayed(functools.partial(numpy.sum, array))(),
        delayed(lambda table: table["x"][0].sum())(table={"x": [matrix]}),
    ]
    assert Parallel(batch_size=1)(calls * 5) == [LARGE] * 20
    assert len(puts) == 3  # The array, and the matrix's values and indices.


def test_a_frame_is_sent_once(on_cluster, puts):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": numpy.ones(LARGE)})
    assert each(lambda f: f.x.sum(), [frame] * 9, batch_size=1) == [LARGE] * 9
    assert len(puts) == 1


def test_an_array_with_the_id_of_a_dead_one_is_not_taken_for_it(on_cluster):
    arrays = (numpy.full(LARGE, n) for n in range(40))
    assert each(numpy.max, arrays, batch_size=1) == list(range(40))


def test_large_arrays_are_read_only_unless_asked(on_cluster, tmp_path):
    def bump(array):
        array[0] += 1
        return array[0]

    large = [numpy.zeros(LARGE)] * 4
    assert each(bump, [numpy.zeros(3)]) == [1]
    assert each(bump, large, mmap_mode="c", batch_size=1) == [1] * 4
    assert each(bump, large, max_nbytes=None, batch_size=1) == [1] * 4
    mapped = numpy.memmap(tmp_path / "out", float, "w+", shape=8)
    for arrays in (large, [mapped], [mapped[::2]]):
        with pytest.raises(ValueError, match="read-only"):
            each(bump, arrays)


def test_arguments_travel_as_they_do_in_any_task(client, on_cluster):
    class Point:
        pass

    assert each(echo, [client.put(1), client.submit(echo, 2)]) == [1, 2]
    assert type(each(echo, [Point()])[0]) is Point
    assert len(set(Parallel(batch_size=1)([delayed(random.random)()] * 6))) == 6


def test_an_unordered_generator_yields_what_is_ready(on_cluster, gate):
    calls = [delayed(gate.hold)("slow"), delayed(echo)("quick")]
    results = Parallel(return_as="generator_unordered")(calls)
    assert next(results) == "quick"
    gate.open()
    assert list(results) == ["slow"]


def test_one_generator_feeds_another_from_an_endless_input(on_cluster):
    first = each(echo, itertools.count(), return_as="generator")
    assert each(abs, itertools.islice(first, 300)) == list(range(300))
    with pytest.warns(UserWarning, match="tasks"):
        first.close()


def test_closing_a_generator_cancels_the_rest(client, on_cluster, gate):
    results = each(gate.hold, range(50), return_as="generator")
    gate.wait_for(2)
    with pytest.warns(UserWarning, match="cancelled"):
        results.close()
    assert have_ended(gate) and wait_for(lambda: all_free(client))


def test_an_error_arrives_as_itself_and_cancels_the_rest(on_cluster, gate):
    class Diverged(Exception):
        pass

    def diverge():
        gate.wait_for(1)
        raise Diverged(7)

    with Parallel(n_jobs=2) as parallel:
        with pytest.raises(Diverged, match="7") as caught:
            parallel([delayed(gate.hold)(), delayed(diverge)(), *[delayed(gate.hold)()] * 50])
        assert "raise Diverged(7)" in str(caught.value.__cause__)
        assert have_ended(gate) and len(gate.starts) == 1
        assert parallel([delayed(echo)(1)]) == [1]


def test_an_error_spares_another_call_in_the_block(on_cluster, gate):
    other = each(gate.hold, ["spared"], return_as="generator")
    with pytest.raises(ZeroDivisionError):
        each(lambda n: 1 / n, [0])
    gate.open()
    assert list(other) == ["spared"]


@pytest.mark.parametrize("position", [0, 200])
def test_an_argument_that_cannot_be_pickled_raises(on_cluster, position):
    with pytest.raises(TypeError, match="pickle"):
        each(echo, [*range(position), threading.Lock()])


def test_a_client_that_closes_ends_the_call(client, on_cluster, gate):
    results = each(gate.hold, range(50), return_as="generator")
    client.shutdown(wait=False)
    gate.open()
    with pytest.raises(RuntimeError, match="after shutdown"):
        list(results)


def test_a_crash_is_retried_as_the_options_say(client, gate):
    with backend(client.options(retries=1)), pytest.raises(ebbtide.WorkerLost):
        each(gate.crash, [0])
    assert len(gate.starts) == 2


@pytest.mark.parametrize("return_as", ["generator", "generator_unordered"])
def test_a_timeout_cancels_the_rest(on_cluster, gate, return_as):
    results = each(gate.hold, range(9), timeout=0.05, return_as=return_as)
    gate.wait_for(2)
    with pytest.raises(multiprocessing.TimeoutError):
        next(results)
    assert have_ended(gate)


def test_ctrl_c_cancels_the_rest(client, on_cluster, gate):
    threading.Thread(
        target=lambda: gate.wait_for(2) and os.kill(os.getpid(), signal.SIGINT)
    ).start()
    with pytest.raises(KeyboardInterrupt):
        each(gate.hold, range(50))
    assert have_ended(gate) and wait_for(lambda: all_free(client))


def test_nested_calls_need_no_spare_cpu_and_keep_the_options(start):
    def leaves(depth):
        if not depth:
            return [(os.getpid(), ebbtide.context().resources["cpu"])]
        found = list(itertools.chain(*each(leaves, [depth - 1] * 2, n_jobs=-1)))
        assert os.getpid() not in dict(found)
        return found

    _, client = start(1, cpu=2)
    with backend(client.options(cpu=2)):
        assert [cpu for _, cpu in leaves(3)] == [2] * 8


def test_a_nested_call_that_asks_for_no_jobs_stays_in_its_task(on_cluster):
    def stays(_):
        return each(lambda _: os.getpid(), [0]) == [os.getpid()]

    assert each(stays, range(2)) == [True, True]


def test_a_smaller_array_that_repeats_is_current_and_private_in_each_batch(client):
    def spoil(array):
        first, array[0, 0] = array[0, 0], -1
        return first

    table = numpy.full((200, 201), numpy.nan)[:, :-1]
    values = [0, 0, 0, 0, 0, 1, 1, 2, 2, 0, 0]

    def calls():
        for value in values:
            table[0, 0] = value
            yield delayed(spoil)(table)

    # After the first, joblib reads a call for each job, and sends both before it reads on.
    with backend(client):
        assert Parallel(n_jobs=2, batch_size=1, pre_dispatch=1)(calls()) == values
