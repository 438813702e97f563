"""Finding a provider by the name that a config gives."""

from ebbtide.model.plugins import find
from ebbtide.providers.base import Provider

BUILT_IN = {
    "local": "ebbtide.providers.local:LocalProvider",
    "kubernetes": "ebbtide.providers.kubernetes:KubernetesProvider",
    "slurm": "ebbtide.providers.slurm:SlurmProvider",
    "ecs": "ebbtide.providers.ecs:EcsProvider",
    "symphony": "ebbtide.providers.symphony:SymphonyProvider",
}


def provider_named(name: str) -> type[Provider]:
    return find(name, "provider", "ebbtide.providers", BUILT_IN, Provider)  # type: ignore[type-abstract]
