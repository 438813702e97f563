"""The `[manager.symphony]` table, and the password that is kept out of it."""

import functools
import os
import sys
from pathlib import Path

from msgspec import Struct

from ebbtide.providers.base import LaunchRefused
from ebbtide.wire import tokens

PASSWORD_VARIABLE = "EBBTIDE_SYMPHONY_PASSWORD"


class SymphonySettings(Struct, forbid_unknown_fields=True):
    application: str
    user: str
    password_file: Path | None = None
    session_type: str = "EbbtideNode"
    client_python: str = sys.executable
    journal: Path | None = None

    def __post_init__(self) -> None:
        for key in ("application", "user", "session_type", "client_python"):
            if not getattr(self, key).strip() or not getattr(self, key).isprintable():
                raise ValueError(f"{key} must be one line of text, not {getattr(self, key)!r}")
        if ":" in self.application or self.application.startswith("-"):
            raise ValueError(
                f"application cannot hold ':' or start with '-', as {self.application!r} does: "
                "soamcontrol would misread it"
            )


@functools.cache
def take_password_from_environment() -> str | None:
    """Once for all managers. What is left there would reach the head's local nodes."""
    password = os.environ.get(PASSWORD_VARIABLE)
    tokens.scrub(PASSWORD_VARIABLE)
    return password


def read_password(file: Path | None) -> str:
    if file is None:
        if password := take_password_from_environment():
            return password
        raise LaunchRefused(f"no Symphony password: set {PASSWORD_VARIABLE} or password_file")
    try:
        password = file.read_text(encoding="utf-8-sig").rstrip("\n")
    except OSError as error:
        raise LaunchRefused(f"cannot read password_file {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise LaunchRefused(f"password_file {file} is not UTF-8") from None
    if not password or "\n" in password:
        raise LaunchRefused(f"password_file {file} must hold the password, on one line")
    return password
