"""Where a process finds its cluster. Whoever holds the token can run code on every node."""

import os
from pathlib import Path

from ebbtide.model.credentials import Token
from ebbtide.model.errors import AuthError

TOKEN_VARIABLE = "EBBTIDE_TOKEN"
ADDRESS_VARIABLE = "EBBTIDE_ADDRESS"
UPLOAD_VARIABLE = "EBBTIDE_UPLOAD"  # Inside a job: the digest of its folder.


def new_token(name: str) -> Token:
    return Token(f"{name}-{os.urandom(3).hex()}", os.urandom(24).hex())


def scrub(variable: str) -> None:
    """Remove a secret from the environment, and from the memory that /proc shows as that."""
    if variable in os.environ:
        import ctypes

        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_void_p
        ctypes.memset(getenv(variable.encode()), 0, len(os.environb[variable.encode()]))
        del os.environ[variable]


def state_folder(given: Path | None) -> Path:
    import platformdirs

    return given or platformdirs.user_state_path("ebbtide")


def read(folder: Path) -> str:
    path = folder / "token"
    return path.read_text(encoding="utf-8-sig").strip() if path.exists() else ""


def write(folder: Path, token: Token) -> None:
    draft = folder / "token.new"
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    draft.write_text(str(token))
    draft.replace(folder / "token")


def find(state_dir: Path | None) -> str:
    """From the folder if one is given; else from the environment, or this user's own head."""
    token = (state_dir is None and os.environ.get(TOKEN_VARIABLE)) or read(state_folder(state_dir))
    if not token:
        raise AuthError(
            f"no token: set {TOKEN_VARIABLE}; there is none in {state_folder(state_dir)}"
        )
    return token
