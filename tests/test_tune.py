"""The pool of groups, and trials, with real processes."""

import gc
import os
import random
import signal
import time
from collections import Counter

import numpy
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Counter as Tally
from support import all_free, run_script, start_script, wait_for, where

import ebbtide
from ebbtide import tune

ONE, TWO, HUGE = [{"cpu": 1}], [{"cpu": 0.5}, {"cpu": 0.5}], [{"cpu": 64}]
SHAPES = st.sampled_from([ONE, TWO, [{"cpu": 2}]])
PICK = st.integers(0, 9)
STEPS = st.one_of(
    st.tuples(st.just("want"), st.lists(SHAPES, max_size=6)),
    st.tuples(st.just("acquire"), PICK),
    st.tuples(st.just("release"), st.tuples(PICK, st.booleans())),
    st.tuples(st.just("resize"), st.tuples(PICK, SHAPES)),
    st.tuples(st.just("sabotage"), PICK),
)


def nothing_is_left(client):
    wait_for(lambda: all_free(client))
    status = client.status()
    assert not (status.groups or status.actors or status.waiting)


@given(st.lists(STEPS, max_size=30))
def test_a_pool_holds_exactly_what_is_wanted(shared_cluster, steps):
    with shared_cluster.client() as client:
        pool, wanted, in_use = tune.GroupPool(client, max_staged=3), [], []
        for step, detail in steps:
            if step == "want":
                wanted = list(detail)
            elif step == "acquire" and wanted:
                if group := pool.acquire(wanted[detail % len(wanted)]):
                    assert group.bundles == wanted.pop(detail % len(wanted))
                    in_use.append(group)
            elif step == "release" and in_use:
                pool.release(in_use.pop(detail[0] % len(in_use)), reuse=detail[1])
            elif step == "resize" and in_use:
                pool.resize(in_use[detail[0] % len(in_use)], detail[1])
            elif step == "sabotage" and (idle := [g for g in pool.groups() if g not in in_use]):
                idle[detail % len(idle)].remove()
            pool.reconcile(wanted)
            held = pool.groups()
            assert {group.id for group in client.status().groups} == {group.id for group in held}
            assert {group for group, state in held.items() if state == "in use"} == set(in_use)
            shapes = Counter(str(g.bundles) for g in held if g not in in_use)
            assert not shapes - Counter(str([{"cpu": float(b["cpu"])} for b in w]) for w in wanted)
            assert min(3, len(wanted)) <= shapes.total()
        pool.close()
        nothing_is_left(client)


def test_s13_a_group_that_is_handed_back_goes_to_the_trial_that_waits(client):
    whole = [{"cpu": 2}]
    with tune.GroupPool(client, max_staged=2) as pool:
        pool.reconcile([whole] * 3)
        assert len(pool.groups()) == 2
        first = wait_for(lambda: pool.acquire(whole))
        stray = client.options(group=first).actor(Tally)
        pool.reconcile([whole])
        pool.release(first)
        assert pool.groups() == {first: "cached"} and not client.status().waiting
        assert pool.acquire(whole) == first
        assert "cleared" in str(stray.add(1).exception())
        pool.reconcile([whole] * 2)
        for _ in range(2):
            pool.release(first)
            assert pool.acquire(whole) == first
        pool.release(first)
        assert not pool.groups()
    nothing_is_left(client)


def test_results_reports_and_failures_that_stay_alone(client):
    def train(trial):
        trial.report(trial.config)
        if trial.config == "raise":
            raise KeyError("mine")
        if trial.config == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if trial.config == "lock":
            trial.report(0, checkpoint=(n for n in ()))
        return trial.config * 2 if trial.config == "return" else None

    configs = ["raise", "crash", "huge", "lock", "return", "report"]
    results = tune.run(client, train, configs, lambda config: HUGE if config == "huge" else ONE)
    errors = [KeyError, ebbtide.ActorLost, ebbtide.Unschedulable, TypeError, type(None), type(None)]
    assert [type(result.error) for result in results] == errors
    assert [(r.config, r.value) for r in results[4:]] == [
        ("return", "returnreturn"),
        ("report",) * 2,
    ]
    assert results[1].reports == ["crash"]
    nothing_is_left(client)


def test_s10_a_trials_tasks_and_actors_land_in_its_group_and_end_with_it(start):
    _, client = start(3, cpu=1)

    def train(trial):
        with ebbtide.Client() as inner:
            actor = inner.options(name=f"of {where()}").actor(Tally)
            spread = inner.options(placement="spread").map(where, range(4))
            return {where(), actor.node().result(), *spread}

    results = tune.run(client, train, range(6), max_running=1)
    assert [len(result.value) for result in results] == [1] * 6
    nothing_is_left(client)


def counting(gate, steps, at_step=lambda trial, step: None, checkpoints=True):
    def train(trial):
        for step in range(trial.checkpoint or 0, steps):
            gate.note(step)
            at_step(trial, step)
            trial.report(trial.resources[0]["cpu"], step + 1 if checkpoints else None)

    return train


def steps_and_nodes(gate):
    return [int(step) for step, _, _ in gate.starts], len({node for _, node, _ in gate.starts})


@pytest.mark.parametrize("checkpoints", [True, False])
def test_a_drain_moves_a_trial_at_its_checkpoint_and_never_without_one(start, gate, checkpoints):
    _, client = start(2, cpu=1)

    def drain(trial, step):
        if step == 2:
            client.drain(where())
            wait_for(lambda: ebbtide.context().draining)

    [result] = tune.run(client, counting(gate, 6, drain, checkpoints), [None])
    assert result.error is None and len(result.reports) == 6
    assert steps_and_nodes(gate) == (list(range(6)), 1 + checkpoints)


def test_a_trial_on_a_dead_node_resumes_from_its_last_checkpoint(start, gate):
    _, client = start(2, cpu=1)
    pids = {node.id: node.pid for node in client.nodes()}

    def die(trial, step):
        if step == 3 and gate.names.count("3") == 1:
            os.kill(pids[where()], signal.SIGKILL)
            time.sleep(60)

    [result] = tune.run(client, counting(gate, 5, die), [None])
    assert len(result.reports) == 5 and steps_and_nodes(gate) == ([0, 1, 2, 3, 3, 4], 2)


def test_freed_cpus_go_to_a_straggler_in_place(start, gate):
    _, client = start(1, cpu=4)

    def train(trial):
        gate.note(trial.config)
        while trial.config == "slow" and trial.resources != [{"cpu": 4}]:
            trial.report(0)
        return trial.resources

    results = tune.run(client, train, ["slow", *"abcde"], grow=True)
    assert results[0].value == [{"cpu": 4}] and gate.names.count("slow") == 1
    nothing_is_left(client)


@pytest.mark.parametrize("checkpoints", [True, False])
def test_a_size_that_its_node_lacks_moves_a_trial_by_checkpoint(standing, gate, checkpoints):
    types = (("small", 1), ("big", 3))
    standing.head(
        "".join(f'[[manager]]\nname = "{n}"\ncpu = {c}\nmin_nodes = 1\n' for n, c in types)
    )
    with standing.client() as client:
        wait_for(lambda: len(client.nodes()) == 2)

        def allocate(trial, running, waiting, nodes):
            return [{"cpu": 3 if 2 <= len(trial.reports) < 30 else 1}]

        train = counting(gate, 40, lambda *_: time.sleep(0.01), checkpoints)
        [result] = tune.run(client, train, [None], grow=allocate)
        assert steps_and_nodes(gate) == (list(range(40)), 1 + checkpoints)
        assert (max(result.reports), result.reports[-1]) == (3 if checkpoints else 1, 1)
        nothing_is_left(client)


SCRIPT = """
    import sys, time, ebbtide
    from ebbtide import tune

    folder, mode = sys.argv[1:]

    def train(trial):
        for step in range(trial.checkpoint or 0, 3):
            print(trial.config, step, flush=True)
            while (trial.config, step) == (1, 2) and mode == "hang":
                time.sleep(1)
            trial.report(step, step + 1)

    with ebbtide.Client() as client:
        results = tune.run(client, train, range(3), folder=folder, max_running=1)
    print([result.reports for result in results])
    """


def test_a_run_that_was_killed_goes_on_from_its_folder(client, tmp_path):
    first = start_script(tmp_path, SCRIPT, tmp_path / "run", "hang")
    while first.stdout.readline() != "1 2\n":
        assert first.poll() is None
    with pytest.raises(ValueError, match="another run is using"):
        tune.run(client, print, range(3), folder=tmp_path / "run")
    first.kill()
    first.communicate()
    out = run_script(tmp_path, SCRIPT, tmp_path / "run", "go")
    assert out == f"1 2\n2 0\n2 1\n2 2\n{[[0, 1, 2]] * 3}\n"
    with pytest.raises(ValueError, match="of another run: its trial 1 has 1"):
        tune.run(client, print, [0, 7, 2], folder=tmp_path / "run")


def test_a_study_supplies_configs_and_prunes(client, capsys):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=4))

    def train(trial):
        for _ in range(3):
            trial.report(trial.config["x"] ** 0.5 * 2 if trial.config["x"] >= 0 else 1 / 0)

    counter = iter(range(-1, 7))
    search = tune.Study(study, lambda trial: {"x": next(counter)}, 8)
    results = tune.run(client, train, search, progress=True)
    states = ["FAIL", *["COMPLETE"] * 5, "PRUNED", "PRUNED"]
    assert [trial.state.name for trial in study.trials] == states and study.best_value == 0
    assert [len(result.reports) for result in results if result.pruned] == [1, 1]
    assert "1 failed, 5 done, 2 pruned" in capsys.readouterr().err


def test_a_shape_that_is_wanted_later_gets_its_turn_at_staging(start):
    _, client = start(1, cpu=1, resources={"x": 1})
    blocked, free = [{"x": 1}], [{"cpu": 1}]
    with client.group(blocked) as holder, tune.GroupPool(client, max_staged=4) as pool:
        assert holder.wait(30)
        pool.reconcile([blocked] * 10)
        pool.reconcile([blocked] * 10 + [free])
        assert len(pool.groups()) == 4
        wait_for(lambda: pool.acquire(free))


def test_a_trial_that_ends_while_waiting_to_move_spoils_no_group_for_the_next(start):
    def train(trial):
        for number in range(trial.checkpoint or 0, 4):
            trial.report(number, number + 1)

    def allocate(*_):
        return draw.choice([None, *([{"cpu": n}] * k for n in (0.5, 1, 2) for k in (1, 2))])

    draw, (_, client) = random.Random(0), start(2, cpu=2)
    results = tune.run(client, train, range(1000), grow=allocate)
    assert {(result.error, tuple(result.reports)) for result in results} == {(None, (0, 1, 2, 3))}
    assert client.status().groups == []


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_keeps_what_finished_and_runs_what_failed_again(client, gate, tmp_path, resume):
    def sweep(broken):
        def train(trial):
            name, check = trial.config
            for step in range(trial.checkpoint or 0, 3):
                gate.note(f"{name}{step}")
                trial.report(step, step + 1 if name == "b" and step == 0 else None)
                check(name, step)

        def check(name, step):
            assert name == "a" or step != 1 or not broken

        configs = [(name, check) for name in "abc"]
        return tune.run(client, train, configs, folder=tmp_path / "run", resume_raised=resume)

    assert [result.error is None for result in sweep(broken=True)] == [True, False, False]
    gate.log.write_text("")
    for _ in range(2):
        assert [(r.error, r.reports) for r in sweep(broken=False)] == [(None, [0, 1, 2])] * 3
        assert gate.names == ["b0", "b1", "b2", "c0", "c1", "c2"][resume:]


def test_a_sweep_that_fails_wholly_is_not_silent(client, caplog):
    tune.run(client, lambda trial: 1 / trial.config, [0, 1], progress=False)
    assert not caplog.text
    tune.run(client, lambda trial: 1 / trial.config, [0, 0], progress=False)
    assert "every trial failed; the first with ZeroDivisionError" in caplog.text


class Plain:
    def __init__(self, size):
        self.size, self.cycle = size, self


@pytest.mark.parametrize(
    "make",
    [
        lambda _, n: numpy.insert(numpy.zeros(2000), 1000, n),
        lambda _, n: [{"model": Plain(n)}],
        lambda client, n: {"data": client.put([n])},
    ],
    ids=["array", "object", "shared"],
)
def test_a_folder_knows_its_own_configs_from_others(client, tmp_path, make):
    def run(n):
        return tune.run(client, lambda _: os.urandom(8), [make(client, n)], folder=tmp_path / "run")

    assert run(1)[0].value == run(1)[0].value
    with pytest.raises(ValueError, match="of another run"):
        run(2)


@pytest.mark.parametrize("same_study", [True, False])
def test_a_study_that_goes_on_has_every_result_under_its_own_config(client, tmp_path, same_study):
    def sweep(study, count, broken):
        def train(trial):
            trial.report(0, checkpoint=trial.checkpoint or trial.config)
            assert trial.number != 1 or not broken
            return trial.checkpoint

        search = tune.Study(study, lambda trial: trial.suggest_float("x", 1, 2), count)
        return tune.run(client, train, search, folder=tmp_path / "run", max_running=1)

    study = optuna.create_study()
    before = sweep(study, 2, broken=True)
    study = study if same_study else optuna.create_study()
    study.enqueue_trial({"x": 1.5})
    configs = [result.config for result in before] + [1.5]
    assert [(r.config, r.value) for r in sweep(study, 3, False)] == [(x, x) for x in configs]
    told = [(t.params["x"], t.value) for t in study.trials if t.state.name != "FAIL"]
    assert sorted(told) == [(x, x) for x in sorted(configs)]


def test_a_trial_that_grew_goes_on_at_its_first_size_when_its_node_leaves(standing):
    standing.head()
    for cpu in "32":
        standing.node("--cpu", cpu)

    def train(trial):
        if trial.checkpoint != "drained":
            while trial.resources != [{"cpu": 3}]:
                trial.report(0, checkpoint="growing")
            client.drain(where())
            wait_for(lambda: ebbtide.context().draining)
            trial.report(0, checkpoint="drained")
        return trial.resources

    with standing.client() as client:
        wait_for(lambda: len(client.nodes()) == 2)
        view = client.options(fit_timeout=0)
        [result] = tune.run(view, train, [None], grow=lambda *_: [{"cpu": 3}])
    assert (result.error, result.value) == (None, ONE)


def test_a_move_to_a_size_that_can_never_fit_does_not_fail_the_trial(client, gate):
    def allocate(trial, *_):
        return [{"cpu": 1.5}, *HUGE] if len(trial.resources) == 2 else None

    train, view = counting(gate, 3), client.options(fit_timeout=0)
    [result] = tune.run(view, train, [None], TWO, grow=allocate)
    assert result.error is None and gate.names == ["0", "1", "2"]


def test_a_long_run_forgets_the_groups_that_it_has_given_back(client):
    def count_groups(*_):
        gc.collect()
        counts.append(sum(isinstance(found, ebbtide.Group) for found in gc.get_objects()))

    def allocate(trial, *_):
        if trial.number in (0, 19) and trial.reports:
            count_groups()

    counts = []
    sizes = [[{"cpu": 1 - n / 100}] for n in range(20)]
    tune.run(client, lambda t: t.report(0), sizes, lambda size: size, allocate, max_running=1)
    assert counts[-1] - counts[0] < 5


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resources": []}, "at least one bundle"),
        ({"resources": {"cpu": 1}}, "list of bundles"),
        ({"max_running": 1.5}, "max_running"),
        ({"max_running": 0}, "max_running"),
        ({"grow": "yes"}, "grow"),
        ({"grow": lambda *_: [{"memory": "1GiB"}]}, "memory in bytes"),
        ({"train": 5}, "train"),
    ],
)
def test_bad_input_is_named(client, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tune.run(client, **{"train": lambda trial: trial.report(0), "configs": [1]} | options)
    nothing_is_left(client)
