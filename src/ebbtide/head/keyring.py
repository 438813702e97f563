"""The tokens that the head honours."""

from ebbtide.head import records
from ebbtide.model import status
from ebbtide.model.credentials import Principal, Token, check_user_name, user_of
from ebbtide.model.errors import NotFound, Refused
from ebbtide.model.messages import CreateToken

MAX_TOKENS = 100_000  # Revoked ones included.
MAX_WEIGHT = 1000


class Keyring:
    def __init__(self, secret: str, pin: str, tokens: dict[str, records.Token]) -> None:
        self.tokens = tokens
        self.changed: set[str] = set()
        self._secret = secret
        self.pin = pin

    def authenticate(self, token_id: str) -> tuple[bytes, Principal] | None:
        principal = Principal.of_derived(token_id, "task")
        if token_id.startswith("node:"):
            principal = Principal("", "node", token_id.removeprefix("node:"))
        if principal is not None:
            verifier = Token.derive(self._secret, token_id).verifier
        elif named := self.tokens.get(token_id):
            verifier, principal = (
                named.verifier,
                Principal(token_id, named.role, None, named.cluster),
            )
        else:
            return None
        return (verifier, principal) if self.honours(principal) else None

    def honours(self, principal: Principal) -> bool:
        named = self.tokens.get(principal.token)
        return not principal.token or (named is not None and not named.revoked)

    def for_node(self, node: str) -> str:
        return str(Token.derive(self._secret, f"node:{node}", self.pin))

    def for_tasks(self, principal: Principal, root: str) -> str:
        return str(Token.derive(self._secret, principal.derived_id("task", root), self.pin))

    def node_key(self, node: str) -> str:
        return Token.derive(self._secret, f"key:{node}").secret

    def pass_to(self, node: str, pin: str, principal: Principal, root: str) -> str:
        return str(Token.derive(self.node_key(node), principal.derived_id("pass", root), pin))

    def weight(self, principal: Principal) -> float:
        return self.tokens[principal.token].weight if principal.token in self.tokens else 1.0

    def add(self, order: CreateToken) -> None:
        token_id, name = order.token, user_of(order.token)
        new = records.Token(order.role, order.verifier, False, order.cluster, order.weight)
        if order.cluster and order.role not in ("user", "read-only"):
            raise Refused(f"a token of the role {order.role} cannot be confined")
        if not 1 / MAX_WEIGHT <= order.weight <= MAX_WEIGHT:
            raise Refused(f"a weight is from {1 / MAX_WEIGHT} to {MAX_WEIGHT}, not {order.weight}")
        if self.tokens.get(token_id) == new:
            return  # Asked again after a reconnection.
        try:
            check_user_name(name)
            check_user_name(token_id[len(name) + 1 :])
        except ValueError as error:
            raise Refused(str(error)) from None
        if token_id in self.tokens or self._live(name):
            raise Refused(f"a token named {name!r} exists; revoke it first")
        if len(self.tokens) >= MAX_TOKENS:
            raise Refused(f"a cluster has at most {MAX_TOKENS:,} tokens")
        self.tokens[token_id] = new
        self.changed.add(token_id)

    def revoke(self, name: str) -> str:
        if (token_id := self._live(name)) is None:
            raise NotFound(f"there is no token named {name!r}")
        self.tokens[token_id].revoked = True
        self.changed.add(token_id)
        return token_id

    def revoked(self) -> list[str]:
        return [token_id for token_id, token in self.tokens.items() if token.revoked]

    def listing(self) -> list[status.Token]:
        live = ((token_id, token) for token_id, token in self.tokens.items() if not token.revoked)
        return [status.Token(user_of(n), t.role, n, t.cluster or None, t.weight) for n, t in live]

    def _live(self, name: str) -> str | None:
        return next((token.id for token in self.listing() if token.name == name), None)
