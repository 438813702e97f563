"""The same checked workloads on ebbtide and its peers, with ratios against ebbtide's targets.

From the repository root, on Linux:

    tests/testbeds/loopback.sh python -m benchmarks
    python -m benchmarks --systems ebbtide,pool --only throughput,roundtrip
    python -m benchmarks --only head-memory    # Ten minutes, so it runs only when named.

Every system runs through its public API with default settings, on one node of two workers unless
a workload says otherwise. Each module of `workloads` opens with the method of its workloads.
"""
