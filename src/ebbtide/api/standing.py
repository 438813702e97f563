"""Starting a head that keeps its state: its folder, store, certificate and admin token."""

import contextlib
import fcntl
import logging
import ssl
from pathlib import Path

from ebbtide.api import service
from ebbtide.api.config import HeadConfig
from ebbtide.api.dashboard import Dashboard
from ebbtide.head import records, store
from ebbtide.model.credentials import Token, user_of
from ebbtide.model.errors import ConfigError, StoreError
from ebbtide.model.machine import Exit
from ebbtide.wire import addresses, tls, tokens

log = logging.getLogger(__name__)

STORE_VARIABLE = "EBBTIDE_STORE"
# The local provider's nodes, and so their tasks, inherit what is left of the environment.
_SECRET_VARIABLES = (STORE_VARIABLE, "PGPASSWORD", tokens.TOKEN_VARIABLE)


def run(
    config: HeadConfig,
    listen: str,
    folder: Path,
    url: str | None,
    pem_files: list[Path],
    advertise: str | None,
    record: Path | None,
    dashboard: str | None,
) -> Exit:
    addresses.split(listen)
    addresses.split(advertise or listen)
    own = _own_certificate(pem_files) if pem_files else None
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(f"another head is using {folder}") from None
        if url is None:
            opened, state = store.open_sqlite(folder)
        else:
            opened, state = store.open_postgres(
                url, lambda: log.info("standing by: another head leads")
            )
        for name in _SECRET_VARIABLES:
            tokens.scrub(name)
        with contextlib.closing(opened), contextlib.ExitStack() as beside:
            cluster = state.cluster.setdefault("", service.new_cluster())
            if not cluster.certificate:
                cluster.certificate = tls.generate()
                opened.commit([("cluster", "", cluster)])
            context, pin = own or tls.serving(cluster.certificate)
            listener = addresses.listen(listen)
            _provide_admin_token(folder, state, opened, pin)
            log.info(
                "listening on %s; the token is in %s", addresses.of(listener), folder / "token"
            )
            if dashboard is not None:
                host, port = addresses.split(addresses.of(listener))
                pages = Dashboard(
                    addresses.join(addresses.LOOPBACK_OF.get(host, host), port), dashboard
                )
                beside.callback(pages.close)
                log.info("the dashboard is at %s", pages.url)
            return service.run(
                service.Service(
                    config, listener, state, opened, None, context, pin, advertise, record
                )
            )


def _own_certificate(files: list[Path]) -> tuple[ssl.SSLContext, str]:
    try:
        context, pin = tls.serving("\n".join(file.read_text("utf-8-sig") for file in files))
    except (OSError, ValueError) as error:
        names = " and ".join(map(str, files))
        raise ConfigError(
            f"{names} must hold a certificate and its unencrypted key, in PEM: {error}"
        ) from None
    return context, pin + tls.RENEWABLE


def _provide_admin_token(folder: Path, state: records.State, opened: store.Store, pin: str) -> None:
    """Keep the one in the folder if it is good, so that a restart locks nobody out."""
    token = Token.parse(tokens.read(folder))
    if token.pin not in ("", pin) and not (
        token.pin.endswith(tls.RENEWABLE) and pin.endswith(tls.RENEWABLE)
    ):
        log.warning("the certificate has changed, so earlier tokens now work only on loopback")
    if state.token.get(token.id) != records.Token("admin", token.verifier):
        taken = {user_of(name) for name, known in state.token.items() if not known.revoked}
        name = next(
            n for n in ("admin", *(f"admin{k + 2}" for k in range(len(taken)))) if n not in taken
        )
        token = tokens.new_token(name)
        state.token[token.id] = records.Token("admin", token.verifier)
        opened.commit([("token", token.id, state.token[token.id])])
    tokens.write(folder, token._replace(pin=pin))
