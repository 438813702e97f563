"""Traces of real workloads, replayed through the production scheduler and autoscaler."""
