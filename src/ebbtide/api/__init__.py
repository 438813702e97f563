"""`Client` and `LocalCluster`: the one place that wires the parts together."""
