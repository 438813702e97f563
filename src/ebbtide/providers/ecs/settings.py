"""The `[manager.ecs]` table."""

import math
from typing import Literal

from msgspec import Struct


class EcsSettings(Struct, frozen=True, forbid_unknown_fields=True):
    cluster: str
    task_definition: str  # FAMILY, FAMILY:REVISION or an ARN.
    container: str = "node"
    capacity: Literal["fargate", "fargate-spot", "ec2"] = "fargate"
    capacity_provider: str | None = None
    subnets: list[str] = []
    security_groups: list[str] = []
    public_ip: bool = False
    tags: dict[str, str] = {}
    region: str | None = None
    profile: str | None = None
    endpoint_url: str | None = None
    list_every: float = 10.0
    listing_lag: float = 300.0  # AWS advises waiting this long for a new task to show.

    def __post_init__(self) -> None:
        for key in ("cluster", "task_definition", "container"):
            if not getattr(self, key):
                raise ValueError(f"{key} must not be empty")
        for key in ("list_every", "listing_lag"):
            if not 0 < getattr(self, key) < math.inf:
                raise ValueError(f"{key} must be a number of seconds above 0")
        for key, most in (("subnets", 16), ("security_groups", 5), ("tags", 50)):
            if len(getattr(self, key)) > most:
                raise ValueError(f"ECS takes at most {most} {key}")
        if self.endpoint_url and not self.endpoint_url.startswith(("https://", "http://")):
            raise ValueError("endpoint_url must start with https:// or http://")
        if self.on_fargate and not self.subnets:
            raise ValueError('Fargate needs subnets, such as subnets = ["subnet-0a1b2c3d"]')
        if self.security_groups and not self.subnets:
            raise ValueError("security_groups needs subnets")
        if self.on_fargate and self.capacity_provider:
            raise ValueError('capacity_provider needs capacity = "ec2"')
        if self.public_ip and not self.on_fargate:
            raise ValueError("ECS gives a public_ip only on Fargate")

    @property
    def on_fargate(self) -> bool:
        return self.capacity != "ec2"

    @property
    def family(self) -> str:
        return self.task_definition.rpartition("/")[2].partition(":")[0]
