"""Tuning, beside Ray Tune, on one node of four CPUs. Steps sleep, so that they fit on any machine.
Times leave out starting the cluster. Tune has its loggers and its table turned off.

trials       200 trials of three reports each and no work. Tune reuses its actors.
straggler    Four trials whose steps take 0.4 s over their CPUs, with a checkpoint after each. Three
             have 3 steps and one has 100. Tune has `ResourceChangingScheduler` with its default
             allocation. The time lost to a resize is from the end of the last step at one size to
             the start of the first at the next.
groups-left  1,000 trials, of which a seeded tenth raise and a twentieth kill their process, under
             an allocation function that picks sizes at random. Then the head counts its groups.
"""

import os
import random
import signal
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks import trial
from benchmarks.spec import Limit, Metric, Ratio, Workload
from benchmarks.systems.base import HOST

CPUS = 4
STEP_S = 0.4


def step(log, name, number, cpus):
    started = time.monotonic()
    time.sleep(STEP_S / cpus)
    with open(log, "a") as file:
        file.write(f"{name} {number} {cpus} {started} {time.monotonic()}\n")


@contextmanager
def our_tuner(adapter):
    from ebbtide import tune

    def brief(trial):
        for _ in range(3):
            trial.report(trial.config)

    def stepping(trial):
        log, name, steps = trial.config
        for number in range(trial.checkpoint or 0, steps):
            step(log, name, number, trial.resources[0]["cpu"])
            trial.report(number, number + 1)

    def run(configs, grow):
        results = tune.run(system.client, stepping if grow else brief, configs, grow=grow)
        return [result.value for result in results]

    with adapter.start_local(1, cpu=CPUS) as system:
        yield run


@contextmanager
def ray_tuner(adapter):
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    import ray
    from ray import tune
    from ray.tune.schedulers import ResourceChangingScheduler

    def brief(config):
        for _ in range(3):
            tune.report({"value": config["given"]})

    def stepping(config):
        (log, name, steps), first = config["given"], 0
        if checkpoint := tune.get_checkpoint():
            with checkpoint.as_directory() as folder:
                first = int(Path(folder, "step").read_text())
        for number in range(first, steps):
            step(log, name, number, tune.get_context().get_trial_resources().head_cpus)
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step").write_text(str(number + 1))
                tune.report({"value": number}, checkpoint=tune.Checkpoint.from_directory(folder))

    def run(configs, grow):
        scheduler = ResourceChangingScheduler() if grow else None
        results = tune.Tuner(
            stepping if grow else brief,
            param_space={"given": tune.grid_search(list(configs))},
            tune_config=tune.TuneConfig(scheduler=scheduler, reuse_actors=not grow),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
        return [result.metrics["value"] for result in results]

    options = {"num_cpus": CPUS, "include_dashboard": False, "_node_ip_address": HOST}
    with (
        ray.init("local", log_to_driver=False, **options),
        tempfile.TemporaryDirectory() as storage,
    ):
        yield run


def tuner(adapter):
    return (ray_tuner if adapter.__name__ == "Ray" else our_tuner)(adapter)


def trials(adapter, quick):
    count = 40 if quick else 200
    with tuner(adapter) as run:
        started = time.monotonic()
        trial.check(run(range(count), grow=False), list(range(count)))
        yield count / (time.monotonic() - started)


def straggler(adapter, quick):
    lengths = (30 if quick else 100, 3, 3, 3)
    with tuner(adapter) as run, tempfile.NamedTemporaryFile("r") as log:
        started = time.monotonic()
        values = run([(log.name, name, steps) for name, steps in enumerate(lengths)], grow=True)
        elapsed = time.monotonic() - started
        steps = [tuple(map(float, line.split()[1:])) for line in log if line.startswith("0 ")]
    trial.check(values, [length - 1 for length in lengths])
    lost = [new[2] - old[3] for old, new in zip(steps, steps[1:], strict=False) if new[1] != old[1]]  # noqa: RUF007
    yield 1000 * statistics.mean(lost), elapsed


def groups_left(adapter, quick):
    from ebbtide import tune

    def train(trial):
        for number in range(trial.checkpoint or 0, 4):
            if number == 2 and trial.config > 0.9:
                raise ValueError
            trial.report(number, number + 1)
            if number == 1 and trial.config < 0.05:
                os.kill(os.getpid(), signal.SIGKILL)

    def allocate(*_):
        return draw.choice([None, *([{"cpu": n}] * k for n in (0.5, 1, 2) for k in (1, 2))])

    draw = random.Random(0)
    configs = [draw.random() for _ in range(200 if quick else 1000)]
    with adapter.start_local(2, cpu=2) as system:
        results = tune.run(system.client, train, configs, grow=allocate)
        trial.check([bool(result.error) for result in results], [x > 0.9 for x in configs])
        trial.check({tuple(r.reports) for r in results if not r.error}, {(0, 1, 2, 3)})
        yield len(system.client.status().groups)


BOTH = ("ebbtide", "ray")

WORKLOADS = (
    Workload(
        trials,
        BOTH,
        Metric("Short trials", "trials/s", "ray", must=Ratio(">=", 10)),
        rounds=1,
        limit_s=150,
    ),
    Workload(
        straggler,
        BOTH,
        Metric("Time lost to a trial's resize", "ms", "ray", must=Ratio("<=", 0.5)),
        Metric("A sweep with a straggler", "s", "ray", must=Ratio("<", 1)),
        rounds=1,
        limit_s=150,
    ),
    Workload(
        groups_left,
        ("ebbtide",),
        Metric("Groups left after 1,000 trials", "groups", must=Limit("<=", 0)),
        rounds=1,
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
