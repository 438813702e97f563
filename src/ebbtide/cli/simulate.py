"""`ebbtide simulate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from ebbtide.cli import options
from ebbtide.cli.options import Json, examples
from ebbtide.model.errors import ConfigError

app = options.group(
    "Replay a trace through the scheduler and the autoscaler.",
    "simulate scaling demand.csv --config head.toml",
)

Plot = Annotated[Path | None, Option(help="Draw it in this PNG, SVG or PDF file.")]
Packer = Annotated[Literal["default", "best-fit"], Option(help="Ours, or a baseline.")]


@app.command(epilog=examples("simulate packing --nodes nodes.csv --pods pods.csv --seeds 10"))
def packing(
    nodes: Annotated[Path, Option(help="A CSV of cpu_milli, memory_mib, gpu and model.")],
    pods: Annotated[Path, Option(help="A CSV of cpu_milli, memory_mib, num_gpu, gpu_milli.")],
    seeds: Annotated[int, Option(min=1, help="How many shuffles to average.")] = 1,
    policy: Packer = "default",
    plot: Plot = None,
    json: Json = False,
) -> None:
    """How much of the GPUs gets allocated when 130% of them is asked for."""
    from ebbtide.simulation.replay import packing, traces

    figure = _figure(plot)
    machines, listed = traces.read_csv(nodes, traces.Machine), traces.read_csv(pods, traces.Pod)
    result = packing.replay(machines, listed, seeds, policy == "best-fit")
    _show(result, "curve", json)
    _draw(figure, plot, result.curve, "GPU asked for (%)", ["GPU allocated (%)"])


@app.command(
    epilog=examples(
        "simulate queue jobs.swf", "simulate queue jobs.swf --policy easy --plot waits.png"
    )
)
def queue(
    log: Annotated[Path, Argument(help="In the Standard Workload Format.")],
    processors: Annotated[int | None, Option(min=1, help="Default: the header's MaxProcs.")] = None,
    policy: Annotated[Literal["default", "easy"], Option(help="Ours, or a baseline.")] = "default",
    plot: Plot = None,
    json: Json = False,
) -> None:
    """How long the jobs of a batch log would wait."""
    from ebbtide.simulation.replay import baselines, batch, traces

    figure, (jobs, stated) = _figure(plot), traces.read_swf(log)
    if (size := processors or stated) is None:
        raise ConfigError(f"{log} has no MaxProcs in its header, so pass --processors")
    chosen = baselines.Easy(size) if policy == "easy" else batch.Production(size)
    result = batch.replay(jobs, size, chosen)
    _show(result, "waits", json)
    hours = [(submitted / 86400, wait / 3600) for submitted, wait in result.waits]
    _draw(figure, plot, hours, "Submitted (days)", ["Wait (hours)"], style=",")


@app.command(epilog=examples("simulate scaling demand.csv --config head.toml --boot 90"))
def scaling(
    trace: Annotated[Path, Argument(help="A CSV of requests, such as `head --record` writes.")],
    config: Annotated[Path, Option(help="A head's TOML file.")],
    boot: Annotated[float, Option(min=0, max=1e6, help="Seconds that a node takes.")] = 60.0,
    move: Annotated[bool, Option(help="Whether movable actors may move.")] = True,
    policy: Packer = "default",
    plot: Plot = None,
    json: Json = False,
) -> None:
    """What these node types would cost for this demand, and how long it would wait."""
    from ebbtide.api.config import HeadConfig
    from ebbtide.scaling.policy import policy_named
    from ebbtide.simulation.replay import scaling, traces

    figure, settings = _figure(plot), HeadConfig.load(config, providers=False)
    if not settings.manager:
        raise ConfigError(f"{config} has no [[manager]]")
    rows, types = traces.read_work(trace), [manager.node_type() for manager in settings.manager]
    for row in () if move else rows:
        row.kind = "actor"
    replay = scaling.Replay(types, policy_named(settings.policy), boot, policy == "best-fit")
    result = replay.run(rows)
    _show(result, "timeline", json)
    span_s = result.timeline[-1][0]
    unit, size = ("Hours", 3600) if span_s > 3 * 3600 else ("Seconds", 1)
    points = [(seconds / size, *rest) for seconds, *rest in result.timeline]
    _draw(figure, plot, points, unit, ["Nodes", "CPUs in use", "Waiting"])


def _show(result: Any, series: str, json: bool) -> None:
    from msgspec import structs

    from ebbtide.cli import render, terminal

    figures = {name: value for name, value in structs.asdict(result).items() if name != series}
    terminal.as_json(figures) if json else render.figures(figures)


def _figure(path: Path | None) -> Any:
    """Made first, so that a long replay is not lost for want of somewhere to draw it."""
    if path is None:
        return None
    if not path.parent.is_dir():
        raise ConfigError(f"there is no folder {path.parent}")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("--plot needs matplotlib: install ebbtide's plot extra") from None
    return Figure(figsize=(8, 4.5), layout="constrained")


def _draw(
    figure: Any,
    path: Path | None,
    points: Sequence[Sequence[float]],
    across: str,
    series: list[str],
    style: str = "-",
) -> None:
    if figure is not None:
        xs, *columns = zip(*points, strict=True)
        panels = figure.subplots(len(series), sharex=True, squeeze=False)[:, 0]
        for panel, name, ys in zip(panels, series, columns, strict=True):
            panel.plot(xs, ys, style, drawstyle="steps-post")
            panel.set(ylabel=name, ylim=(0, None))
        panels[-1].set_xlabel(across)
        figure.savefig(path)
