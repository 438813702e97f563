"""Launching, listing and stopping pods."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from http import HTTPStatus

import httpx2
from lightkube import ApiError, AsyncClient
from lightkube.models.authorization_v1 import ResourceAttributes, SelfSubjectAccessReviewSpec
from lightkube.resources.authorization_v1 import SelfSubjectAccessReview
from lightkube.resources.core_v1 import Pod

from ebbtide.model.provision import Cadence, Sighting, Stage
from ebbtide.providers.base import Launch, LaunchRefused, Provider, Site, Throttled
from ebbtide.providers.kubernetes.manifests import OWNER_LABEL, Blueprint, secret_for
from ebbtide.providers.kubernetes.settings import KubernetesSettings
from ebbtide.providers.kubernetes.status import sighting

PERMISSIONS = {"pods": ("create", "delete", "get", "list", "watch"), "secrets": ("create",)}
# A node is empty by the time that it is stopped, so a hung one need not get a drain's grace.
STOP_GRACE_S = 10
PAGE_SIZE = 250
_REQUEST_TIMEOUT_S = 45  # An admission webhook may take 30.
_REFUSALS = {
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.UNPROCESSABLE_ENTITY,
}


class KubernetesProvider(Provider):
    Settings = KubernetesSettings
    cadence = Cadence(list_every_s=10, list_gap_s=0.5, calls_per_s=50, burst=100)

    def __init__(self, settings: KubernetesSettings, site: Site) -> None:
        super().__init__(settings, site)
        self._settings = settings
        self._blueprint = Blueprint(settings, site)
        # A pod that lacks its Secret and is not in here lost it to a crash or an error.
        self._secret_sent: set[str] = set()
        # A pod can end and vanish between listings. The next one still says how it ended.
        self._endings: dict[str, Sighting] = {}

    @cached_property
    def _client(self) -> AsyncClient:
        timeout = httpx2.Timeout(_REQUEST_TIMEOUT_S)
        return AsyncClient(self._settings.login(), self._blueprint.namespace, timeout)

    async def check(self) -> None:
        with self._plain_errors():
            missing = [
                f"{verb} {resource}"
                for resource, verbs in PERMISSIONS.items()
                for verb in verbs
                if not await self._may(verb, resource)
            ]
        if missing:
            where = f"in the namespace {self._client.namespace}"
            raise PermissionError(f"{where}, this account may not {', '.join(missing)}")

    async def launch(self, launch: Launch) -> None:
        self._secret_sent.add(launch.node)
        self._endings.pop(launch.node, None)
        try:
            with self._plain_errors():
                pod = await self._create_pod(launch)
                if _is_starting(pod):
                    await self._create_secret(pod, launch)
        except BaseException:
            self._secret_sent.discard(launch.node)
            raise

    async def list(self) -> dict[str, Sighting]:
        pods = self._client.list(Pod, labels={OWNER_LABEL: self.site.owner}, chunk_size=PAGE_SIZE)
        with self._plain_errors():
            found = {node: self._sight(node, p) async for p in pods if (node := self._node_of(p))}
        endings, self._endings = self._endings, {}
        return found | endings

    async def watch(self, changed: Callable[[], None]) -> None:
        seen: dict[str, Sighting] = {}
        with self._plain_errors():
            async for event, pod in self._client.watch(Pod, labels={OWNER_LABEL: self.site.owner}):
                if not (node := self._node_of(pod)):
                    continue
                now = self._sight(node, pod)
                if now.stage is Stage.ENDED:
                    self._endings[node] = now
                if event == "DELETED":
                    seen.pop(node, None)
                    self._secret_sent.discard(node)
                    changed()
                elif seen.get(node) != now:
                    seen[node] = now
                    changed()

    async def stop(self, node: str) -> None:
        self._secret_sent.discard(node)
        with self._plain_errors():
            pod = await self._get(node)
            if pod and self._node_of(pod):
                with _tolerating(HTTPStatus.NOT_FOUND):
                    await self._client.delete(Pod, node, grace_period=STOP_GRACE_S)

    async def close(self) -> None:
        if client := vars(self).pop("_client", None):
            await client.close()

    async def _create_pod(self, launch: Launch) -> Pod:
        try:
            return await self._client.create(self._blueprint.pod(launch))
        except ApiError as error:
            if _code(error) not in (HTTPStatus.CONFLICT, *_REFUSALS):
                raise
            # Quota is checked before the name, so a refusal may hide an earlier attempt's pod.
            pod = await self._get(launch.node)
            if pod and self._node_of(pod):
                return pod
            if pod:
                raise LaunchRefused(f"someone else has a pod named {launch.node}") from None
            if _code(error) == HTTPStatus.CONFLICT:  # Launches raced to update a quota's count.
                raise Throttled(str(error)) from None
            raise LaunchRefused(str(error)) from None

    async def _create_secret(self, pod: Pod, launch: Launch) -> None:
        try:
            await self._client.create(secret_for(pod, launch))
        except ApiError as error:
            if _code(error) in _REFUSALS:
                await self.stop(launch.node)
                raise LaunchRefused(str(error)) from None
            if error.status.reason == "Conflict":
                raise Throttled(str(error)) from None
            if error.status.reason != "AlreadyExists":
                raise

    async def _get(self, node: str) -> Pod | None:
        with _tolerating(HTTPStatus.NOT_FOUND):
            return await self._client.get(Pod, node)
        return None

    async def _may(self, verb: str, resource: str) -> bool:
        action = ResourceAttributes(namespace=self._client.namespace, verb=verb, resource=resource)
        spec = SelfSubjectAccessReviewSpec(resourceAttributes=action)
        review = await self._client.create(SelfSubjectAccessReview(spec=spec))
        return bool(review.status and review.status.allowed)

    def _node_of(self, pod: Pod) -> str | None:
        """Its node's id, if it is this site's. A copy made by `kubectl debug`, say, is not."""
        assert pod.metadata and pod.metadata.name
        labelled = (pod.metadata.labels or {}).get(OWNER_LABEL) == self.site.owner
        return pod.metadata.name if labelled and self.site.owns(pod.metadata.name) else None

    def _sight(self, node: str, pod: Pod) -> Sighting:
        return sighting(pod, node in self._secret_sent)

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPStatusError as error:
            if error.response is not None and _code(error) == HTTPStatus.TOO_MANY_REQUESTS:
                raise Throttled(str(error)) from None
            raise
        except httpx2.TransportError as error:  # These name no server, and some have no text.
            server, cause = self._client.config.cluster.server, str(error) or type(error).__name__
            raise ConnectionError(f"no answer from Kubernetes at {server}: {cause}") from None


def _is_starting(pod: Pod) -> bool:
    assert pod.metadata and pod.status
    return pod.status.phase == "Pending" and not pod.metadata.deletionTimestamp


def _code(error: httpx2.HTTPStatusError) -> int:
    return error.response.status_code


@contextlib.contextmanager
def _tolerating(code: HTTPStatus) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if _code(error) != code:
            raise
