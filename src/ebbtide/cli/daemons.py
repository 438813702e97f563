"""The commands that run until they are stopped: `head`, `node` and `manager`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from ebbtide.api import logs
from ebbtide.cli.options import DEFAULT_ADDRESS, Address, StateDir, examples, pairs
from ebbtide.model.errors import ConfigError, EbbtideError
from ebbtide.wire import addresses, tokens

app = typer.Typer()

Config = Annotated[Path | None, Option(help="A TOML file of node types.")]
LogFormat = Annotated[
    logs.Format,
    Option(envvar="EBBTIDE_LOG_FORMAT", case_sensitive=False, help="Of the log, on stderr."),
]
LogLevel = Annotated[
    logs.Level,
    Option(envvar="EBBTIDE_LOG_LEVEL", case_sensitive=False, help="The least that is logged."),
]

HEAD_EXAMPLES = examples(
    "head --dashboard",
    "head --config head.toml --listen 0.0.0.0:7711",
    "head --metrics 127.0.0.1:7713 --log-format json",
)
NODE_EXAMPLES = examples(
    "node --cpu 4 --memory 16GiB",
    "node --address head.example.org:7711 --label zone=a",
    "node --type licensed --resource licence=2",
)
MANAGER_EXAMPLES = examples(
    "manager --config slurm.toml --address head.example.org:7711",
    "manager --config head.toml --name batch --log-level debug",
    "manager check --config head.toml",
)
CHECK_EXAMPLES = examples(
    "manager check --config head.toml", "manager check --config head.toml --name batch"
)


@app.command(epilog=HEAD_EXAMPLES)
def head(
    config: Config = None,
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="For nodes and clients.")
    ] = DEFAULT_ADDRESS,
    advertise: Annotated[
        str | None,
        Option(metavar="HOST[:PORT]", help="Where launched nodes reach it. Default: this host."),
    ] = None,
    state_dir: StateDir = None,
    store: Annotated[
        str | None,
        Option(
            envvar="EBBTIDE_STORE",
            metavar="URL",
            help="postgresql://... Default: SQLite in the state folder.",
        ),
    ] = None,
    record: Annotated[
        Path | None, Option(help="Add its demand to this CSV, for `simulate scaling`.")
    ] = None,
    dashboard: Annotated[bool, Option("--dashboard", help="Serve the dashboard.")] = False,
    dashboard_listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Where --dashboard serves it.")
    ] = "127.0.0.1:7712",
    metrics: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz, with no token."),
    ] = None,
    tls_cert: Annotated[Path | None, Option(help="Your own certificate chain, in PEM.")] = None,
    tls_key: Annotated[
        Path | None, Option(help="Its key, unless that is in the same file.")
    ] = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
) -> None:
    """Run a head. It writes an admin token to the file named token in the state folder."""
    from ebbtide.api import standing
    from ebbtide.api.config import HeadConfig

    with logs.to_stderr(log_format, log_level):
        options = standing.HeadOptions(
            config=HeadConfig.load(config) if config else HeadConfig(),
            folder=tokens.state_folder(state_dir),
            listen=listen,
            advertise=advertise,
            store_url=store,
            pem_files=[path for path in (tls_cert, tls_key) if path],
            record=record,
            dashboard=dashboard_listen if dashboard else None,
            metrics=metrics,
        )
        _finish(standing.run(options))


@app.command(epilog=NODE_EXAMPLES)
def node(
    address: Address = DEFAULT_ADDRESS,
    cpu: Annotated[float | None, Option(help="Default: all that it may use.")] = None,
    gpu: Annotated[float | None, Option(help="Default: those that NVML finds.")] = None,
    memory: Annotated[str | None, Option(help="Such as 16GiB. Enforced if given.")] = None,
    resource: Annotated[list[str] | None, Option(metavar="NAME=N", help="Repeatable.")] = None,
    label: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Repeatable.")] = None,
    type: Annotated[str, Option(help="A name for this kind of node.")] = "manual",
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Default: the interface that reaches the head."),
    ] = None,
    advertise: Annotated[
        str | None,
        Option(metavar="HOST[:PORT]", help="Where clients reach it, if not where it listens."),
    ] = None,
    state_dir: StateDir = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
) -> None:
    """Offer this machine to a head. SIGTERM or Ctrl-C drains it. Reads EBBTIDE_TOKEN."""
    from ebbtide.api.config import PRELOAD
    from ebbtide.hardware.measure import capacity
    from ebbtide.model.launch import NodeConfig
    from ebbtide.model.nodes import check_type_name
    from ebbtide.model.resources import MEMORY
    from ebbtide.node import main

    check_type_name(type)
    addresses.split(advertise or DEFAULT_ADDRESS)
    total = capacity(cpu, gpu, memory, pairs(resource, "--resource", float))
    limit = None if memory is None else total.get(MEMORY)
    labels = pairs(label, "--label", str)
    config = NodeConfig(
        addresses.several(address),
        total,
        type,
        labels,
        listen=listen,
        advertise=advertise,
        memory_limit=limit,
        preload=PRELOAD,
    )
    with logs.to_stderr(log_format, log_level):
        _finish(main.run(config, tokens.find(state_dir)))


manager_app = typer.Typer(rich_markup_mode=None)
app.add_typer(manager_app, name="manager")

Names = Annotated[
    list[str] | None, Option("--name", metavar="NAME", help="Only this manager. Repeatable.")
]


@manager_app.callback(invoke_without_command=True, epilog=MANAGER_EXAMPLES)
def manager(
    context: typer.Context,
    config: Config = None,
    name: Names = None,
    address: Address = DEFAULT_ADDRESS,
    state_dir: StateDir = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
) -> None:
    """Launch and stop nodes for a head that runs elsewhere. Reads EBBTIDE_TOKEN."""
    if context.invoked_subcommand is None:
        from ebbtide.api import managing

        with logs.to_stderr(log_format, log_level):
            settings = _managers(config, name)
            _finish(managing.run(settings, addresses.several(address), tokens.find(state_dir)))


@manager_app.command(epilog=CHECK_EXAMPLES)
def check(
    context: typer.Context,
    config: Config = None,
    name: Names = None,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="For its own head. Default: any port of this host."),
    ] = None,
) -> None:
    """Try each provider's credentials, launch one node, run a task on it, and stop it."""
    from ebbtide.api.rehearsal import rehearse

    before = context.parent.params if context.parent else {}
    for chosen in _managers(config or before.get("config"), name or before.get("name")).manager:
        rehearse(chosen, listen, lambda line: print(line, flush=True))


def _managers(path: Path | None, names: list[str] | None) -> Any:
    from ebbtide.api.config import HeadConfig
    from ebbtide.model.plugins import nearest

    if path is None:
        raise typer.BadParameter("name the file that has the managers", param_hint="--config")
    config = HeadConfig.load(Path(path))
    known = {manager.name: manager for manager in config.manager}
    for name in names or ():
        if name not in known:
            raise ConfigError(f"{path} has no manager {name!r}: {nearest(name, known)}")
    config.manager = [known[name] for name in dict.fromkeys(names or known)]
    if not config.manager:
        raise ConfigError(f"{path} has no [[manager]]")
    return config


def _finish(ending: Any) -> None:
    if not ending.planned:
        raise EbbtideError(f"stopped: {ending.reason}")
    logs.log.info("stopped: %s", ending.reason)
