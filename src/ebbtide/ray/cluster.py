"""A Ray head and Ray nodes, each on a lease."""

import atexit
import contextlib
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Mapping
from typing import Any, Self

import ebbtide
from ebbtide.ray import internals
from ebbtide.ray.fleet import Fleet, RayNode, Size, end, warn
from ebbtide.ray.host import RayHost, Started

STEP_S = 0.2
# What a Ray node must not inherit from a view of the client.
PLAIN_ACTOR: dict[str, Any] = {"detached": False, "restarts": 0, "movable": False, "concurrency": 1}


class Cluster:
    """Ray on leases of `client`. It starts with a head and no nodes.

    Each Ray node is a lease of `cpu`, `gpu`, `memory` and `resources`, placed by the options of
    `client`. `head` holds options for the head's lease, which has no CPU and is awaited for up to
    `timeout` seconds.
    """

    def __init__(
        self,
        client: ebbtide.Client,
        cpu: int = 1,
        *,
        gpu: int = 0,
        memory: int | str | None = None,
        resources: Mapping[str, float] | None = None,
        head: Mapping[str, Any] | None = None,
        timeout: float = 600,
    ) -> None:
        internals.check_version()
        if not isinstance(client, ebbtide.Client):
            raise TypeError(f"expected an ebbtide.Client, not {client!r}")
        _check_count(cpu, "cpu", least=1)
        _check_count(gpu, "gpu")
        _check_seconds(timeout, "timeout")
        custom = dict(resources or {})
        lease: dict[str, Any] = {"cpu": cpu, "gpu": gpu, "resources": custom}
        if memory is not None:
            lease["memory"] = memory
        leases = client.options(**PLAIN_ACTOR | lease, leaves_on_drain=True)
        head_lease = {"cpu": 0, "gpu": 0, "resources": {}, **(head or {})}
        # How much memory Ray offers is known once a node has started.
        shape = {"CPU": cpu, "GPU": gpu, "memory": math.inf, **custom}

        self.token = secrets.token_hex(32)
        self._client = client
        self._error: Exception | None = None
        self._closing = threading.Event()
        self._connection = contextlib.ExitStack()
        self._head = client.options(**head_lease | PLAIN_ACTOR).actor(RayHost)
        self._head_start = self._head.start(self.token, None)
        try:
            self._started = self._await_head(timeout)
        except BaseException:
            end(client, self._head, self._head_start)
            raise
        self.address = self._started.address
        self._fleet = Fleet(leases, shape, self._head, self.address, self.token)
        self._thread = threading.Thread(target=self._run, name="ebbtide-ray", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def scale(self, n: int) -> None:
        """Keep `n` Ray nodes. It returns at once; `wait` waits for them."""
        _check_count(n, "the number of nodes")
        self._check_open()
        self._fleet.size = Size(n, n)

    def adapt(self, *, minimum: int = 0, maximum: int, idle_timeout: float = 10) -> None:
        """Follow Ray's pending demand, and give up nodes that are idle for `idle_timeout` s."""
        _check_count(minimum, "minimum")
        _check_count(maximum, "maximum", least=minimum)
        _check_seconds(idle_timeout, "idle_timeout")
        self._check_open()
        self._fleet.size = Size(minimum, maximum, idle_timeout)

    def wait(self, n: int, timeout: float = 600) -> None:
        """Wait until `n` Ray nodes are running. If a start fails, it raises the cause."""
        _check_count(n, "the number of nodes")
        _check_seconds(timeout, "timeout")
        deadline, earlier = time.monotonic() + timeout, self._fleet.failure
        while True:
            self._check_open()
            if sum(node.state == "running" for node in self.nodes()) >= n:
                return
            if (failure := self._fleet.failure) and failure is not earlier:
                raise failure
            if time.monotonic() >= deadline:
                raise TimeoutError(f"fewer than {n} Ray nodes after {timeout:g} s: {self.why()}")
            self._closing.wait(STEP_S / 4)

    def nodes(self) -> list[RayNode]:
        """The Ray nodes, apart from the head."""
        return [RayNode(m.state, m.node_id, m.ray_id) for m in self._fleet.members]

    def why(self) -> str:
        """Why nodes have not come or gone, and why Ray's pending work has no room."""
        if self._closing.is_set():
            return self._ending()
        size = self._fleet.size
        settled = f"nothing waits, and the cluster keeps {size.minimum} to {size.maximum} nodes"
        return "; ".join(dict.fromkeys(self._fleet.reasons())) or settled

    def connect(self, **options: Any) -> Any:
        """Call `ray.init` for this cluster, with any `options` of that, and return its context."""
        self._check_open()
        with contextlib.ExitStack() as stack:
            local = self._started
            if local.machine != socket.gethostname() or not os.path.isdir(local.folder):
                local = self._start_local_node(stack)
            context = stack.enter_context(
                internals.driver(self.address, self.token, local.host, local.folder, **options)
            )
            self._connection.enter_context(stack.pop_all())
        return context

    def close(self) -> None:
        """Disconnect, and end every lease. Ray work that is still running is cut off."""
        atexit.unregister(self.close)
        try:
            self._connection.close()
        finally:
            self._closing.set()
            end(self._client, self._head, self._head_start)  # The thread may be waiting for it.
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ebbtide.ray.Cluster {self.address} nodes={len(self.nodes())}>"

    def _await_head(self, timeout: float) -> Started:
        try:
            started: Started = self._head_start.result(timeout)
        except TimeoutError:
            why = self._client.why(self._head)
            raise TimeoutError(f"the Ray head did not start in {timeout:g} s: {why}") from None
        return started

    def _start_local_node(self, stack: contextlib.ExitStack) -> Started:
        """A driver needs a Ray node on its own machine. This one has a private lease."""
        port = int(self.address.rpartition(":")[2])
        with socket.create_connection((self._started.host, port), internals.RPC_TIMEOUT_S) as link:
            host = link.getsockname()[0]
        private = stack.enter_context(ebbtide.LocalCluster(1, cpu=1))
        client = stack.enter_context(private.client())
        started: Started = client.actor(RayHost).start(self.token, self.address, host).result()
        return started

    def _run(self) -> None:
        try:
            while not self._closing.wait(STEP_S):
                self._step()
        except Exception as error:
            if not self._closing.is_set():
                self._error = error
                self._closing.set()
                if isinstance(error, ebbtide.ActorLost):
                    warn(self._ending())
        finally:
            for member in self._fleet.members:
                self._fleet.release(member)
            end(self._client, self._head, self._head_start)

    def _step(self) -> None:
        # Ray's head may be too busy to answer. The next step starts from what is true then.
        with contextlib.suppress(TimeoutError):
            self._fleet.step()

    def _ending(self) -> str:
        if isinstance(self._error, ebbtide.ActorLost):
            return f"the Ray cluster has ended, since its head was lost: {self._error}"
        return f"the Ray cluster has ended: {self._error or 'it was closed'}"

    def _check_open(self) -> None:
        if self._closing.is_set():
            raise ebbtide.EbbtideError(self._ending()) from self._error


def _check_count(value: object, name: str, least: int = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def _check_seconds(value: object, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")
