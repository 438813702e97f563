"""Starting a head that keeps its state, and what is served beside it."""

import contextlib
import fcntl
import importlib.util
import logging
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from ebbtide.api import identity, managing, service
from ebbtide.api.config import HeadConfig
from ebbtide.api.dashboard import Dashboard, checked
from ebbtide.head import records, store
from ebbtide.model.errors import ConfigError, StoreError
from ebbtide.model.machine import Exit
from ebbtide.wire import addresses, tls, tokens

if TYPE_CHECKING:
    from ebbtide.api.monitor import Monitor

log = logging.getLogger(__name__)

METRICS_PORT = 7713


class HeadOptions(Struct, kw_only=True):
    config: HeadConfig
    folder: Path
    listen: str
    advertise: str | None = None
    store_url: str | None = None
    pem_files: list[Path] = []
    record: Path | None = None
    dashboard: str | None = None  # Where to serve it,
    metrics: str | None = None  # and these.

    def __post_init__(self) -> None:
        """A bad option is refused now, and not when a standby comes to lead."""
        addresses.split(self.listen)
        addresses.split(self.advertise or self.listen)
        if self.dashboard is not None:
            self.dashboard = checked(self.dashboard)
        if self.record is not None:
            self.record.open("a").close()
        if self.metrics is not None:
            self.metrics = addresses.join(*addresses.split(self.metrics, METRICS_PORT))


def run(options: HeadOptions) -> Exit:
    own = identity.own_certificate(options.pem_files) if options.pem_files else None
    with contextlib.ExitStack() as stack:
        stack.enter_context(_locked(options.folder))
        # Before the store, since a standby waits there.
        monitor = stack.enter_context(_monitor(options.metrics)) if options.metrics else None
        opened, state = _open_store(options)
        stack.callback(opened.close)
        for name in managing.SECRET_VARIABLES:
            tokens.scrub(name)
        cluster = state.cluster.setdefault("", service.new_cluster())
        if not cluster.certificate:
            cluster.certificate = tls.generate()
            opened.commit([("cluster", "", cluster)])
        context, pin = own or tls.serving(cluster.certificate)
        listener = addresses.listen(options.listen)
        identity.provide_admin_token(options.folder, state, opened, pin)
        log.info(
            "listening on %s; the token is in %s", addresses.of(listener), options.folder / "token"
        )
        if options.dashboard:
            stack.enter_context(_dashboard(options.dashboard, listener))
        return service.run(
            service.Service(
                options.config,
                listener,
                state,
                opened,
                context=context,
                pin=pin,
                advertise=options.advertise,
                record=options.record,
                monitor=monitor,
            )
        )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(f"another head is using {folder}") from None
        yield


def _open_store(options: HeadOptions) -> tuple[store.Store, records.State]:
    if options.store_url is None:
        return store.open_sqlite(options.folder)
    return store.open_postgres(
        options.store_url, lambda: log.info("standing by: another head leads")
    )


def _monitor(listen: str) -> "contextlib.closing[Monitor]":
    if importlib.util.find_spec("prometheus_client") is None:
        raise ConfigError("--metrics needs prometheus-client: install ebbtide's metrics extra")
    from ebbtide.api.monitor import Monitor

    monitor = Monitor(listen)
    log.info("the metrics are at %s", monitor.url)
    return contextlib.closing(monitor)


def _dashboard(listen: str, head: socket.socket) -> contextlib.closing[Dashboard]:
    pages = Dashboard(addresses.from_this_machine(head), listen)
    log.info("the dashboard is at %s", pages.url)
    return contextlib.closing(pages)
