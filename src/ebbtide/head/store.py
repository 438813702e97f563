"""The head's records, in SQLite or PostgreSQL. The same statements serve both.

One head at a time holds a store, by a lock that ends with its process or its connection. Taking
over raises the epoch, and every commit checks it, so a head that was replaced can write nothing.
"""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from ebbtide.head.records import KINDS, Change, State
from ebbtide.model.errors import StoreError

# The statements that bring a store from each version to the next. Add to it; never edit it.
MIGRATIONS: list[list[str]] = [
    [
        "CREATE TABLE ebbtide_meta (version INTEGER NOT NULL, epoch BIGINT NOT NULL)",
        "INSERT INTO ebbtide_meta VALUES (0, 0)",
        "CREATE TABLE ebbtide_records"
        " (kind TEXT NOT NULL, name TEXT NOT NULL, body BYTEA NOT NULL, PRIMARY KEY (kind, name))",
    ],
]
FILE_NAME = "state.sqlite"
# PostgreSQL ends the session of a leader that is silent for this long, which frees its lock.
LEADER_SILENCE_S = 3
_LOCK_KEY = 0x65626274696465  # "ebbtide"


class Store:
    def __init__(self, connection: Any, place: str, marker: str, errors: type[Exception]) -> None:
        self.epoch = 0
        self._connection = connection
        self._place = place
        self._marker = marker
        self._errors = errors

    def _run(self, statement: str, *values: object) -> Any:
        return self._connection.execute(statement.replace("?", self._marker), values)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (self._errors, msgspec.MsgspecError, KeyError) as error:
            reason = f"{error!r}" if isinstance(error, KeyError) else str(error).strip()
            raise StoreError(f"the store in {self._place} cannot be used: {reason}") from None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        """A failure ends the head, and closing the connection rolls back."""
        with self._explained():
            self._run("BEGIN")
            yield
            self._run("COMMIT")

    def version(self, has_tables: bool) -> int:
        with self._explained():
            rows = (
                self._run("SELECT version FROM ebbtide_meta").fetchall() if has_tables else [(0,)]
            )
        if len(rows) != 1 or not isinstance(rows[0][0], int):
            raise StoreError(f"the store in {self._place} is damaged: it has no version")
        if rows[0][0] > len(MIGRATIONS):
            raise StoreError(
                f"the store in {self._place} has format {rows[0][0]}, which a newer ebbtide wrote; "
                f"this one reads up to {len(MIGRATIONS)}"
            )
        return int(rows[0][0])

    def read(self) -> State:
        state = State()
        with self._explained():
            for kind, name, body in self._run("SELECT kind, name, body FROM ebbtide_records"):
                getattr(state, kind)[name] = msgspec.msgpack.decode(body, type=KINDS[kind])
        return state

    def take_over(self, version: int) -> State:
        """Migrate, read, and raise the epoch; or, if any of that fails, change nothing."""
        try:
            with self._transaction():
                for statement in (s for migration in MIGRATIONS[version:] for s in migration):
                    self._run(statement)
                state = self.read()
                self._run("UPDATE ebbtide_meta SET version = ?, epoch = epoch + 1", len(MIGRATIONS))
                [(self.epoch,)] = self._run("SELECT epoch FROM ebbtide_meta").fetchall()
        except StoreError:
            self.close()
            raise
        return state

    def commit(self, changes: list[Change]) -> None:
        with self._transaction():
            if not self._run(
                "UPDATE ebbtide_meta SET epoch = epoch WHERE epoch = ?", self.epoch
            ).rowcount:
                raise StoreError(f"another head has taken over the store in {self._place}")
            for kind, name, record in changes:
                self._run("DELETE FROM ebbtide_records WHERE kind = ? AND name = ?", kind, name)
                if record is not None:
                    body = msgspec.msgpack.encode(record)
                    self._run("INSERT INTO ebbtide_records VALUES (?, ?, ?)", kind, name, body)

    def confirm(self) -> None:
        """Raise unless this head still leads."""
        with self._explained():
            if self._run("SELECT epoch FROM ebbtide_meta").fetchall() != [(self.epoch,)]:
                raise StoreError(f"another head has taken over the store in {self._place}")

    def close(self) -> None:
        self._connection.close()


def open_sqlite(folder: Path) -> tuple[Store, State]:
    """The caller holds the folder's lock."""
    path = folder / FILE_NAME
    if not path.exists():
        path.touch(mode=0o600)
    elif not path.stat().st_size and (folder / "token").exists():  # That follows the first commit.
        raise StoreError(f"the store in {path} is damaged: it is empty")
    store = Store(sqlite3.connect(path, isolation_level=None), str(path), "?", sqlite3.Error)
    with contextlib.ExitStack() as refused, store._explained():
        refused.callback(store.close)
        if (verdict := store._run("PRAGMA quick_check").fetchone()[0]) != "ok":
            raise StoreError(f"the store in {path} is damaged: {verdict}")
        version = store.version(bool(store._run("SELECT 1 FROM sqlite_master").fetchone()))
        # Not a write-ahead log: this way the one file is the whole store, to copy or to check.
        store._run("PRAGMA journal_mode = TRUNCATE")
        store._run("PRAGMA synchronous = FULL")
        refused.pop_all()
    return store, store.take_over(version)


def open_postgres(url: str, waiting: Callable[[], None]) -> tuple[Store, State]:
    """Blocks, as a standby, for as long as another head leads."""
    try:
        import psycopg
    except ImportError:
        raise StoreError(
            "a PostgreSQL store needs psycopg: install ebbtide's postgres extra"
        ) from None
    try:
        timeouts = {"connect_timeout": 10, "tcp_user_timeout": LEADER_SILENCE_S * 1000}
        connection = psycopg.connect(url, autocommit=True, keepalives_idle=5, **timeouts)  # type: ignore[arg-type]
    except psycopg.OperationalError as error:
        raise StoreError(f"cannot reach the PostgreSQL store: {str(error).strip()}") from None
    except psycopg.Error:  # Its text may quote the URL, password and all.
        raise StoreError(
            "the store must be a URL such as postgresql://USER@HOST/DATABASE"
        ) from None
    store = Store(connection, f"PostgreSQL database {connection.info.dbname}", "%s", psycopg.Error)
    with store._explained():
        if not store._run("SELECT pg_try_advisory_lock(?)", _LOCK_KEY).fetchone()[0]:
            waiting()
            store._run("SELECT pg_advisory_lock(?)", _LOCK_KEY)
        for setting in ("idle_session_timeout", "idle_in_transaction_session_timeout"):
            store._run(f"SET {setting} = '{LEADER_SILENCE_S}s'")
        has_tables = store._run("SELECT to_regclass('ebbtide_meta')").fetchone()[0] is not None
    return store, store.take_over(store.version(has_tables))
