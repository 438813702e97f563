"""A seeded chaos run of real processes, on hosts in network namespaces. See `python -m chaos -h`.

The seed fixes the faults and each client's choices. It cannot fix how processes interleave, so
a run that fails keeps its journal and logs.
"""
