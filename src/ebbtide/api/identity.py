"""What a standing head is known by: an operator's own certificate, and the admin token."""

import logging
import ssl
from pathlib import Path

from ebbtide.head import records, store
from ebbtide.model.credentials import Token, user_of
from ebbtide.model.errors import ConfigError
from ebbtide.wire import tls, tokens

log = logging.getLogger(__name__)


def own_certificate(files: list[Path]) -> tuple[ssl.SSLContext, str]:
    try:
        context, pin = tls.serving("\n".join(file.read_text("utf-8-sig") for file in files))
    except (OSError, ValueError) as error:
        names = " and ".join(map(str, files))
        raise ConfigError(
            f"{names} must hold a certificate and its unencrypted key, in PEM: {error}"
        ) from None
    return context, pin + tls.RENEWABLE


def provide_admin_token(folder: Path, state: records.State, opened: store.Store, pin: str) -> None:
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
