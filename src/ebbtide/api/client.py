"""The executor that users call."""

from __future__ import annotations

import concurrent.futures
import contextlib
import operator
import os
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from ebbtide.api import actors, groups
from ebbtide.api.actors import Actor
from ebbtide.api.groups import Group
from ebbtide.api.handle import Handle
from ebbtide.api.jobs import Jobs
from ebbtide.api.private import PrivateHead
from ebbtide.api.virtual_clusters import VirtualClusters, checked_cluster
from ebbtide.client.future import Future
from ebbtide.model import messages as m
from ebbtide.model.nodes import NodeState
from ebbtide.model.options import DEFAULT_MAX_PAYLOAD, Options, misplaced, terms_of, traits_of
from ebbtide.model.overview import Overview
from ebbtide.model.resources import checked_count, checked_number, checked_text, parse_size
from ebbtide.model.shape import Strategy
from ebbtide.model.status import DrainReport, Node, Status
from ebbtide.wire import addresses, tokens

if TYPE_CHECKING:
    from ebbtide.client.mapping import Mapping
    from ebbtide.client.nested import Scope
    from ebbtide.client.session import Session
    from ebbtide.client.values import Shared
    from ebbtide.wire.archives import Source

_DEFAULT_TERMS = terms_of({})
T = TypeVar("T")
H = TypeVar("H", bound=Handle)


class Client(concurrent.futures.Executor):
    """Runs calls on a cluster. Safe from many threads.

    With no address, and no `EBBTIDE_ADDRESS`, it starts a private cluster on this machine, which
    ends when the client does. Inside a task it joins the task's cluster.

    `address` may list a head and its standbys. `upload` names modules, files and folders for nodes
    that do not have them. `max_payload` limits the size of any one argument list or result.
    With `virtual_cluster`, its work runs only on the nodes of that.
    """

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        virtual_cluster: str | None = None,
        upload: Iterable[Source] = (),
        max_payload: int | str = DEFAULT_MAX_PAYLOAD,
        max_workers: None = None,
    ) -> None:
        if max_workers is not None or isinstance(address, int):
            raise TypeError("a client has no size; for N workers use LocalCluster(cpu=N).client()")
        limit = parse_size(max_payload, "max_payload")
        if limit < m.INLINE_BYTES:
            raise ValueError(
                f"max_payload must be at least {m.INLINE_BYTES:,} bytes, not {limit:,}"
            )
        self._options: Options = {}
        self._terms = _DEFAULT_TERMS
        self._not_for_tasks: str | None = None
        self._root: Client | None = None  # What a view keeps alive.
        if address is None and _inside_a_worker():
            from ebbtide.api import nested

            scope = nested.scope(virtual_cluster)
            self._session: Session = scope.session
            self._calls: Session | Scope = scope
            return
        if address is None:
            address = os.environ.get(tokens.ADDRESS_VARIABLE) or None
        self._session = self._calls = _connect(address, token, limit, upload, virtual_cluster)
        # As with the standard pool, a client that is dropped ends once its calls have finished.
        weakref.finalize(self, self._session.shutdown, wait=False).atexit = False

    def options(self, **options: Unpack[Options]) -> Self:
        """A view of this client whose work has these options, on top of any that it has."""
        view = object.__new__(type(self))
        view._session, view._calls, view._root = self._session, self._calls, self._root or self
        view._options = self._options | options
        view._terms = terms_of(view._options)
        view._not_for_tasks = misplaced(view._options, "task")
        traits_of(view._options)
        if isinstance(group := options.get("group"), Group) and group._bound is not self._session:
            group._known_id()  # Or our calls could reach the head before another client's group.
        return view

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Run `fn(*args, **kwargs)`. A future among the arguments stands for its value."""
        if self._not_for_tasks:
            raise TypeError(self._not_for_tasks)
        return self._calls.submit(self._terms, fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        buffersize: int | None = None,
        progress: bool | str = False,
        return_exceptions: bool = False,
    ) -> Iterator[T]:
        """Like the built-in `map`, in order. Short calls are sent in chunks.

        All the input is submitted at once, unless `buffersize` limits how far ahead of the
        results it runs. `chunksize` is an upper bound. `timeout` is for the whole map.
        """
        self._session.check_open()
        if self._not_for_tasks:
            raise TypeError(self._not_for_tasks)
        deadline = None if timeout is None else time.monotonic() + timeout
        for name, size in (("chunksize", chunksize), ("buffersize", buffersize)):
            if size is not None:
                checked_count(size, name, least=1)
        mapping = self._calls.mapping(self._terms, fn, iterables, chunksize, buffersize)
        results = mapping.results(deadline, return_exceptions)
        if progress:
            results = _with_bar(mapping, results, iterables, progress)
        try:
            mapping.feed()
        except BaseException:
            mapping.abandon()
            raise
        return results

    def put(self, value: Any) -> Shared:
        """Fix a value now, to send to each node once. Its arrays are read-only in tasks."""
        self._session.check_open()
        return self._session.values.put(value)

    def actor(self, cls: type, /, *args: Any, **kwargs: Any) -> Actor:
        """Start `cls(*args, **kwargs)` in a process of its own. It returns before that has run."""
        return self._keep(actors.create(self._session, self._options, cls, args, kwargs))

    def get_actor(self, name: str) -> Actor:
        info = self._session.ask(m.ActorInfo, m.FindActor, checked_text(name)).result()
        return self._keep(
            Actor(info.id, info.title, info.methods, self._session.address, self._session)
        )

    def kill(self, actor: Actor) -> None:
        """End an actor and its subprocesses, with no restart. Its unfinished calls fail."""
        if not isinstance(actor, Actor):
            raise TypeError(f"expected an actor, not {actor!r}")
        self._session.ask(None, m.KillActor, actor._known_id()).result()

    def group(self, bundles: groups.Bundles, strategy: Strategy = "pack") -> Group:
        """Reserve bundles such as `{"cpu": 1}`, all or none. It returns before they are placed."""
        return self._keep(groups.create(self._session, self._options, bundles, strategy))

    def _keep(self, handle: H) -> H:
        handle._keeps = self
        return handle

    def cancel(self, future: concurrent.futures.Future[Any]) -> bool:
        """Cancel a call, and kill it if it is running. False if it had already finished."""
        return self._own(future).stop()

    def why(self, thing: concurrent.futures.Future[Any] | Actor | Group | Node | str) -> str:
        """Why a call, actor or group is waiting, or why a node has not left."""
        if isinstance(thing, Handle):
            return str(self._session.ask(str, m.WhyResident, thing._known_id()).result())
        if isinstance(thing, Node | str):
            return str(self._session.ask(str, m.WhyNode, _node_id(thing)).result())
        return self._session.why(self._own(thing))

    def nodes(self) -> list[Node]:
        """The nodes that have joined and not left."""
        present = (NodeState.READY, NodeState.DRAINING)
        known = self._session.ask(list[Node], m.GetNodes).result()
        return [node for node in known if node.state in present]

    def status(self) -> Status:
        """Every node, what waits and why, and the latest launches and departures."""
        status: Status = self._session.ask(Status, m.GetStatus).result()
        return status

    def overview(self, rows: int = 50) -> Overview:
        """Totals, cost and the first rows of each list. It stays quick on a large cluster."""
        found: Overview = self._session.ask(
            Overview, m.GetOverview, checked_count(rows, "rows")
        ).result()
        return found

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Write the calls that finish inside the `with` block to a file that Perfetto opens."""
        from ebbtide.client.trace import Trace

        self._session.check_open()
        with open(path, "wb") as file:
            trace = Trace(time.monotonic())
            try:
                with self._session.tracing(trace):
                    yield
            finally:
                trace.write(file)
                if trace.dropped:
                    text = f"{path} is at its limit, and lacks the last {trace.dropped:,} calls"
                    warnings.warn(text, stacklevel=3)

    def drain(self, node: Node | str, deadline: float | None = None) -> Future[DrainReport]:
        """Empty a node and stop it. Calls still running `deadline` seconds on are cut off."""
        seconds = None if deadline is None else checked_number(deadline, "deadline")
        return self._session.ask(DrainReport, m.DrainNode, _node_id(node), seconds)

    @property
    def virtual_clusters(self) -> VirtualClusters:
        return VirtualClusters(self._session, self)

    @property
    def jobs(self) -> Jobs:
        return Jobs(self._session, self._options, self)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._calls.shutdown(wait, cancel_queued=cancel_futures)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if not isinstance(error, KeyboardInterrupt):
                self.shutdown()
        finally:  # After Ctrl-C, before or during the wait, nothing is waited for.
            if not self._session.closed:
                self._session.shutdown(wait=True, abort=True)

    def __repr__(self) -> str:
        options = "".join(f" {name}={value!r}" for name, value in self._options.items())
        return f"<ebbtide.Client {self._session.address}{options}>"

    def _repr_html_(self) -> str:
        from ebbtide.api import notebook

        return notebook.cluster(repr(self), self._session)

    def __reduce__(self) -> tuple[Any, ...]:
        """In a task it is that task's own client, with the same options."""
        return _inner_client, (self._options,)

    def _own(self, future: object) -> Future[Any]:
        if not isinstance(future, Future) or future.source is not self._session:
            raise TypeError(f"expected a future of this client, not {future!r}")
        return future


def _inside_a_worker() -> bool:
    return getattr(sys.modules.get("ebbtide.node.context"), "habitat", None) is not None


def _inner_client(options: Options) -> Client:
    if not _inside_a_worker():
        raise TypeError("a client can be passed to a task, but cannot be unpickled anywhere else")
    return Client().options(**options)


def _connect(
    address: str | Sequence[str] | None,
    token: str | None,
    max_payload: int,
    upload: Iterable[Source],
    cluster: str | None,
) -> Session:
    digest, archive = os.environ.get(tokens.UPLOAD_VARIABLE) if address else None, b""
    if cluster is not None:
        cluster = None if cluster == "default" else checked_cluster(cluster)
    if (
        sources := list(upload)
        if isinstance(upload, Iterable) and not isinstance(upload, str)
        else [upload]
    ):
        from ebbtide.wire import archives

        digest, archive = archives.pack(sources)
    if address is None:
        head = PrivateHead.one_node()
        session = head.connect(max_payload, digest)
        session.when_closed.append(head.stop)
    else:
        from ebbtide.client.session import Session

        heads = ",".join(addresses.several(address))
        session = Session(
            heads, token or tokens.find(None), max_payload, upload=digest, cluster=cluster
        )
    try:
        if cluster is not None:
            VirtualClusters(session).get(cluster)
        if digest is not None and archive:
            session.upload(digest, archive)
    except BaseException:
        session.shutdown(wait=True, abort=True)
        raise
    return session


def _node_id(node: Node | str) -> str:
    if not isinstance(node, Node | str):
        raise TypeError(f"expected a node or its id, not {node!r}")
    return checked_text(node) if isinstance(node, str) else node.id


def _with_bar(
    mapping: Mapping, results: Iterator[T], iterables: Iterable[Any], title: bool | str
) -> Iterator[T]:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError("progress= needs tqdm: install ebbtide's progress extra") from None
    total = min(map(operator.length_hint, iterables), default=0) or None
    bar = tqdm(total=total, desc=title if isinstance(title, str) else None)
    mapping.advance = bar.update

    def shown() -> Iterator[T]:
        with bar:
            yield from results

    return shown()
