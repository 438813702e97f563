"""Every use of a name that Ray does not promise to keep. Check all of it before adding a version.

Ray is imported late, since it reads its environment once, as it loads.
"""

# mypy: allow-untyped-calls

import contextlib
import importlib.metadata
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ebbtide
from ebbtide.ray.demand import Ask, Resources, Sighting, Survey

SUPPORTED = ("2.61",)
LEAST_STORE_BYTES = 75 * 2**20
RPC_TIMEOUT_S = 10
LOG_TAIL_CHARACTERS = 1000
# The resources that Ray adds for a node's address and for a placement group.
BOUND_RESOURCE = re.compile(r"node:.*|.+_group_(\d+_)?[0-9a-f]{36}")


def check_version() -> None:
    try:
        version = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError("ebbtide.ray needs Ray: install ebbtide's ray extra") from None
    if ".".join(version.split(".")[:2]) not in SUPPORTED:
        raise ImportError(
            f"ebbtide.ray supports Ray {' and '.join(SUPPORTED)}, not {version}: "
            "install ebbtide's ray extra"
        )


def environment(token: str) -> dict[str, str]:
    """What the processes of a node need to inherit."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        "RAY_AUTH_SKIP_METRICS": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Otherwise each worker leaves the process group that ends with the lease.
        "RAY_process_group_cleanup_enabled": "0",
        # With this off, Ray uses the address that it is given, and never probes for another.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


class Processes:
    """The processes of one Ray node, as children of this one. With no `head`, it is the head.

    `ray start` will not do: it refuses to join on loopback, and its head always runs a process
    that queries cloud metadata services and reports home.
    """

    def __init__(self, host: str, head: str | None, folder: str, lease: dict[str, float]) -> None:
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        class NodeWithoutDashboard(Node):
            def start_api_server(self, **_: Any) -> None:
                self._webui_url = ""

        custom = dict(lease)
        cpu, gpu, memory = (int(custom.pop(name, 0)) for name in ("cpu", "gpu", "memory"))
        heap, store = _divide_memory(memory, cpu)
        params = RayParams(
            gcs_address=head,
            node_ip_address=host,
            temp_dir=folder,
            num_cpus=cpu,
            num_gpus=gpu,
            memory=heap,
            object_store_memory=store,
            resources=custom,
            no_monitor=True,
            include_dashboard=False,
            dashboard_agent_listen_port=0,  # Like all the others: any free port.
        )
        self._node = NodeWithoutDashboard(params, head=head is None, shutdown_at_exit=False)
        self.address: str = self._node.gcs_address
        self.ray_id: str = self._node.node_id

    def ended(self) -> str | None:
        """How the node ended, if it has."""
        for name, process in self._node.dead_processes():
            if name in ("raylet", "gcs_server"):
                how = f"its {name} exited with status {process.returncode}"
                with contextlib.suppress(OSError):
                    log = Path(self._node.get_logs_dir_path(), f"{name}.err")
                    if tail := log.read_text(errors="replace")[-LOG_TAIL_CHARACTERS:].strip():
                        how += f": {tail}"
                return how
        return None

    def survey(self) -> Survey:
        from ray.core.generated import autoscaler_pb2

        protocol: Any = autoscaler_pb2
        with self._gcs() as gcs:
            reply = gcs.get_cluster_resource_state(timeout_s=RPC_TIMEOUT_S)
        state = protocol.GetClusterResourceStateReply.FromString(reply).cluster_resource_state
        nodes = {
            node.node_id.hex(): Sighting(
                total=_plain(node.total_resources),
                free=_plain(node.available_resources),
                idle_s=node.idle_duration_ms / 1000 if node.status == protocol.IDLE else None,
                activity=" ".join(node.node_activity),
            )
            for node in state.node_states
            if node.status != protocol.DEAD
        }
        pending = [*_asks(state.pending_resource_requests)]
        pending += (_gang(gang) for gang in state.pending_gang_resource_requests)
        floor = [
            ask
            for constraint in state.cluster_resource_constraints
            for ask in _asks(constraint.resource_requests)
        ]
        return Survey(nodes, [ask for ask in pending if ask.bundles], floor)

    def drain(self, ray_id: str, only_if_idle: bool) -> bool:
        """Whether Ray accepted. The node then takes no new work, and exits once it is idle."""
        from ray.core.generated import autoscaler_pb2

        kind = "IDLE_TERMINATION" if only_if_idle else "PREEMPTION"
        reason = getattr(autoscaler_pb2, f"DRAIN_NODE_REASON_{kind}")
        with self._gcs() as gcs:
            accepted, _ = gcs.drain_node(
                ray_id, reason, "ebbtide is taking the lease back", 0, timeout=RPC_TIMEOUT_S
            )
        return bool(accepted)

    @contextlib.contextmanager
    def _gcs(self) -> Iterator[Any]:
        from ray.exceptions import RayError

        try:
            yield self._node.get_gcs_client()
        except RayError as error:
            raise TimeoutError(f"the Ray head did not answer: {error}") from None


@contextlib.contextmanager
def driver(address: str, token: str, host: str, folder: str, **options: Any) -> Iterator[Any]:
    """This process as a driver, through the node on this machine that has `folder`."""
    import ray
    from ray._private import ray_constants
    from ray._private.authentication.authentication_utils import is_token_auth_enabled

    if ray.is_initialized():
        raise ebbtide.EbbtideError("this process is already connected to Ray: call ray.shutdown()")
    if not is_token_auth_enabled():
        raise ebbtide.AuthError("a hosted Ray cluster needs token auth: unset RAY_AUTH_MODE")
    earlier_token, probes = os.environ.get("RAY_AUTH_TOKEN"), ray_constants.ENABLE_RAY_CLUSTER
    try:
        _use_token(token)
        ray_constants.ENABLE_RAY_CLUSTER = False  # As in `environment`.
        yield ray.init(address, _node_ip_address=host, _temp_dir=folder, **options)
    finally:
        if ray.is_initialized() and ray.get_runtime_context().gcs_address == address:
            ray.shutdown()
        if os.environ.get("RAY_AUTH_TOKEN") == token:  # Or it has since connected elsewhere.
            _use_token(earlier_token)
            ray_constants.ENABLE_RAY_CLUSTER = probes


def _use_token(token: str | None) -> None:
    loader = importlib.import_module("ray._raylet").AuthenticationTokenLoader
    if token is None:
        del os.environ["RAY_AUTH_TOKEN"]
    else:
        os.environ["RAY_AUTH_TOKEN"] = token
    loader.instance().reset_cache()


def _divide_memory(memory: int, cpu: int) -> tuple[int, int]:
    """Bytes for the heap and the object store. A lease with none has its CPUs' share."""
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_num_cpus, resolve_object_store_memory

    memory = memory or int(get_system_memory() * min(1, max(cpu, 1) / max(get_num_cpus(), 1)))
    store = max(LEAST_STORE_BYTES, resolve_object_store_memory(memory))
    if memory <= store:
        raise ValueError(f"a Ray node needs over 75 MiB of memory, not {memory:,} bytes")
    return memory - store, store


def _plain(resources: Any) -> Resources:
    return {name: amount for name, amount in resources.items() if not _is_bound(name)}


def _is_bound(resource: str) -> bool:
    return BOUND_RESOURCE.fullmatch(resource) is not None


def _can_go_anywhere(request: Any) -> bool:
    selective = any(selector.label_constraints for selector in request.label_selectors)
    return not selective and not any(map(_is_bound, request.resources_bundle))


def _asks(counted: Any) -> Iterator[Ask]:
    for each in counted:
        if _can_go_anywhere(each.request):
            yield Ask([dict(each.request.resources_bundle)], each.count)


def _gang(gang: Any) -> Ask:
    requests = (
        gang.bundle_selectors[0].resource_requests if gang.bundle_selectors else gang.requests
    )
    requests = [request for request in requests if _can_go_anywhere(request)]
    bundles = [dict(request.resources_bundle) for request in requests]
    rules = [rule for request in requests for rule in request.placement_constraints]
    if any(rule.HasField("affinity") for rule in rules):
        names = {name for bundle in bundles for name in bundle}
        bundles = [{name: sum(bundle.get(name, 0) for bundle in bundles) for name in names}]
    return Ask(bundles, apart=any(rule.HasField("anti_affinity") for rule in rules))
