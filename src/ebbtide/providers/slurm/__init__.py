"""One Slurm job for each node, named by the node's id."""

from ebbtide.providers.slurm.provider import SlurmProvider

__all__ = ["SlurmProvider"]
