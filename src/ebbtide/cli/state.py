"""The head's state folder."""

import os
from pathlib import Path

import platformdirs

from ebbtide.model.errors import AuthError
from ebbtide.wire.tokens import TOKEN_VARIABLE, new_token


def token_file(state_dir: Path | None) -> Path:
    return (state_dir or platformdirs.user_state_path("ebbtide")) / "token"


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig").strip() if path.exists() else ""


def ensure_token(state_dir: Path | None) -> str:
    """The token of an earlier run if there is one, so that a restart locks nobody out."""
    path = token_file(state_dir)
    if token := _read(path):
        return token
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"token.{os.getpid()}")
    draft.touch(mode=0o600, exist_ok=False)
    draft.write_text(token := new_token())
    draft.replace(path)
    return token


def find_token(state_dir: Path | None) -> str:
    path = token_file(state_dir)
    token = (state_dir is None and os.environ.get(TOKEN_VARIABLE)) or _read(path)
    if not token:
        raise AuthError(f"no token: set {TOKEN_VARIABLE}, or pass --state-dir ({path} has none)")
    return token
