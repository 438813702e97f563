"""Amazon ECS: one standalone task for each node, on Fargate, Fargate Spot or EC2."""

from ebbtide.providers.ecs.provider import EcsProvider

__all__ = ["EcsProvider"]
