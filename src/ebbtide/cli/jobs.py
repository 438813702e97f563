"""`ebbtide job`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from ebbtide.api.logs import printable
from ebbtide.cli import options
from ebbtide.cli.options import DEFAULT_ADDRESS, Address, Json, Rows, StateDir, examples
from ebbtide.model.status import Job

if TYPE_CHECKING:
    from ebbtide.api.jobs import Jobs

app = options.group(
    "Run commands on the cluster that outlive the terminal.",
    "job submit -- python train.py",
    "job list",
)

JobId = Annotated[str, Argument(help="As submit printed it.")]


@app.command(
    context_settings={"allow_interspersed_args": False},
    epilog=examples(
        "job submit -- python train.py",
        "job submit --cluster ml --nodes gpu=2 -- python train.py",
    ),
)
def submit(
    command: Annotated[list[str], Argument(help="The program and its arguments, after --.")],
    cluster: Annotated[str | None, Option(help="The virtual cluster to run in.")] = None,
    nodes: Annotated[
        list[str] | None, Option(metavar="TYPE=N", help="Nodes of its own. Repeatable.")
    ] = None,
    folder: Annotated[Path, Option(help="What to upload, and run in a copy of.")] = Path("."),
    env: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Repeatable.")] = None,
    cpu: Annotated[float, Option(help="For the command itself.")] = 0,
    gpu: Annotated[float, Option(help="For the command itself.")] = 0,
    memory: Annotated[str | None, Option(help="For the command itself.")] = None,
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
    json: Json = False,
) -> None:
    """Start a job and print its id."""
    from ebbtide.cli import terminal

    counts = options.pairs(nodes, "--nodes", int, "TYPE=N")
    jobs = _jobs(address, state_dir, cluster, cpu=cpu, gpu=gpu, memory=memory)
    job = jobs.submit(command, folder=folder, nodes=counts, env=options.pairs(env, "--env", str))
    terminal.as_json(job) if json else print(job.id)


@app.command("list", epilog=examples("job list", "job list --json"))
def list_all(
    rows: Rows = 50,
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
    json: Json = False,
) -> None:
    """Show the jobs, and why any is waiting. The latest unfinished ones come first."""
    from ebbtide.cli import render, terminal

    if json:
        return terminal.as_json(_jobs(address, state_dir).list())
    cluster = options.overview(address, state_dir, rows)
    return terminal.show(render.jobs(cluster.jobs, cluster.counts["jobs"], "No jobs."))


@app.command(epilog=examples("job logs job-5e1f07c2 --follow"))
def logs(
    job: JobId,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until it ends.")] = False,
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
) -> None:
    """Print what a job has printed."""
    for data in _jobs(address, state_dir).logs(job, follow):
        sys.stdout.buffer.write(data)
        sys.stdout.flush()


@app.command(epilog=examples("job wait job-5e1f07c2"))
def wait(job: JobId, address: Address = DEFAULT_ADDRESS, state_dir: StateDir = None) -> None:
    """Wait for a job to end, and exit as it did. One that was stopped or lost never gives 0."""
    ended = _jobs(address, state_dir).wait(job)
    print(_ending(ended), file=sys.stderr)
    raise typer.Exit(ended.exit_code or int(ended.state != "succeeded"))


@app.command(epilog=examples("job stop job-5e1f07c2"))
def stop(job: JobId, address: Address = DEFAULT_ADDRESS, state_dir: StateDir = None) -> None:
    """Send a job SIGTERM, and after 10 s SIGKILL. Everything that it made ends with it."""
    print(_ending(_jobs(address, state_dir).stop(job)))


def _ending(job: Job) -> str:
    return printable(f"{job.id} {job.state}: {job.reason}")


def _jobs(address: str, state_dir: Path | None, cluster: str | None = None, **needs: Any) -> "Jobs":
    from ebbtide.api.jobs import Jobs

    return Jobs(options.connect(address, state_dir, cluster), needs)
