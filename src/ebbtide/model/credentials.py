"""Tokens, and who holds them.

A token is ID.SECRET.PIN. The pin, if any, is of the certificate to expect. A *named* token has a
random secret, of which the head stores only a hash. The others are derived from a key, so whoever
has that key can check them with nothing stored:

    node:NODE                a node's own, good for that id alone
    task:NAMED:ROLE:ROOT:VC  for clients inside the tasks of one root client
    pass:NAMED:ROLE:ROOT:VC  lets that root's clients into one node
"""

import hashlib
import hmac
import re
from typing import Literal, NamedTuple

Role = Literal["admin", "user", "node", "manager", "read-only"]


class Token(NamedTuple):
    id: str
    secret: str
    pin: str = ""

    @classmethod
    def parse(cls, text: str) -> "Token":
        return cls(*[*text.strip().split(".", 2), "", ""][:3])

    @classmethod
    def derive(cls, key: str, id: str, pin: str = "") -> "Token":
        return cls(id, hmac.digest(key.encode(), id.encode(), "sha256")[:24].hex(), pin)

    @property
    def key(self) -> bytes:
        """What a handshake proves knowledge of."""
        return hashlib.sha256(self.secret.encode()).digest()

    @property
    def verifier(self) -> bytes:
        """Enough to check a proof, but not to make one."""
        return hashlib.sha256(self.key).digest()

    def __str__(self) -> str:
        return ".".join(self).rstrip(".")

    def __repr__(self) -> str:
        return f"<token {self.id}>"


class Principal(NamedTuple):
    token: str  # The id of the named token that it stems from. Empty for a node's own.
    role: Role
    scope: str | None = None  # The one root client, or node, that it may act as.
    cluster: str = ""  # The virtual one that its work runs in.

    @classmethod
    def of_derived(cls, id: str, kind: str) -> "Principal | None":
        match id.split(":"):
            case [found, token, "admin" | "user" as role, root, cluster] if found == kind:
                return cls(token, "admin" if role == "admin" else "user", root, cluster)
        return None

    def derived_id(self, kind: str, root: str) -> str:
        return f"{kind}:{self.token}:{self.role}:{root}:{self.cluster}"

    @property
    def user(self) -> str:
        return user_of(self.token)

    def may_touch(self, user: str) -> bool:
        return self.role == "admin" or self.user == user


def user_of(token_id: str) -> str:
    """A named token's id is NAME-SUFFIX, so that a name's next token inherits what it owns."""
    if ":" in token_id:
        token_id = token_id.split(":")[1]
    return token_id.rpartition("-")[0]


def check_user_name(name: str) -> None:
    if not re.fullmatch("[a-z0-9][a-z0-9_-]{0,31}", name):
        raise ValueError(f"a token's name is 1 to 32 of a-z, 0-9, _ and -, not {name!r}")
