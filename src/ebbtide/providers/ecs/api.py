"""boto3, kept off the event loop."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError, NoCredentialsError, NoRegionError, ProfileNotFound

from ebbtide.providers.base import Throttled
from ebbtide.providers.ecs.settings import EcsSettings

THROTTLING_CODES = ("ThrottlingException", "Throttling", "RequestLimitExceeded")


def error_code(error: Exception) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, ClientError) else ""


def had_no_effect(error: Exception) -> bool:
    """Whether ECS turned the call down, or it was never sent."""
    if isinstance(error, ClientError):
        return 400 <= error.response["ResponseMetadata"]["HTTPStatusCode"] < 500
    return isinstance(error, NoCredentialsError | NoRegionError | ProfileNotFound)


class Api:
    def __init__(self, settings: EcsSettings, threads: int) -> None:
        self._settings = settings
        self._config = Config(
            retries={"mode": "standard", "total_max_attempts": 1},  # The manager retries.
            max_pool_connections=threads,
            connect_timeout=10,
            read_timeout=30,
        )
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="ebbtide-ecs")
        self._lock = threading.Lock()
        self._client: Any = None

    async def call(self, operation: str, **request: Any) -> dict[str, Any]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._call, operation, request)

    def _call(self, operation: str, request: dict[str, Any]) -> dict[str, Any]:
        try:
            return dict(getattr(self._connect(), operation)(**request))
        except ClientError as error:
            if error_code(error) in THROTTLING_CODES:
                raise Throttled(str(error)) from error
            raise

    def _connect(self) -> Any:
        """Not done in the constructor, since finding credentials may take a network call."""
        with self._lock:
            if self._client is None:
                settings = self._settings
                session = boto3.Session(profile_name=settings.profile, region_name=settings.region)
                # A client made without credentials would never look for them again.
                if session.get_credentials() is None:
                    raise NoCredentialsError
                self._client = session.client(
                    "ecs", endpoint_url=settings.endpoint_url, config=self._config
                )
            return self._client

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._client is not None:
            self._client.close()
