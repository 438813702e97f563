"""A live page about a cluster, served by a process that is only a client of the head."""
