"""The real state machines on a virtual clock and network, under seeded faults."""
