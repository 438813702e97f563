"""Nodes as bare Kubernetes pods."""

from ebbtide.providers.kubernetes.provider import KubernetesProvider

__all__ = ["KubernetesProvider"]
