"""Who may connect to a node: holders of a pass that the head, or the node itself, has derived."""

import functools

from ebbtide.model.credentials import Principal, Token
from ebbtide.model.machine import Peer


class Door:
    def __init__(self, pin: str) -> None:
        self.key = ""  # Nobody is let in until the head has given it.
        self.revoked: set[str] = set()
        self.principals: dict[Peer, Principal] = {}
        self._pin = pin

    def authenticate(self, token_id: str) -> tuple[bytes, Principal] | None:
        principal = Principal.of_derived(token_id, "pass")
        if principal is None or not self.key or principal.token in self.revoked:
            return None
        return Token.derive(self.key, token_id).verifier, principal

    def pass_for(self, task_token: str) -> str:
        """For the clients inside that root's workers here."""
        return _pass_for(self.key, self._pin, task_token)


@functools.lru_cache(maxsize=1024)
def _pass_for(key: str, pin: str, task_token: str) -> str:
    return str(Token.derive(key, "pass:" + Token.parse(task_token).id.partition(":")[2], pin))
