"""Nodes as long-lived tasks of IBM Spectrum Symphony, each in a session of its own.

`soamapi` is built for only some Pythons, and can abort a process as it exits. So it is imported
only by two scripts, which need nothing else but Python 3.8: `client.py`, a child of the manager,
and `service.py`, which Symphony runs on its hosts.
"""

from ebbtide.providers.symphony.provider import SymphonyProvider

__all__ = ["SymphonyProvider"]
