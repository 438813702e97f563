"""Errors that ebbtide raises itself. An exception from user code arrives as its own type."""


class EbbtideError(Exception):
    """The base of every error that comes from ebbtide rather than from user code."""


class Unschedulable(EbbtideError):
    """No node, and no type of node, could ever fit the work."""


class WorkerLost(EbbtideError):
    """The process or node that ran a call died, and the call has no retries left."""


class ActorLost(EbbtideError):
    """The actor has ended or restarted. The message gives the cause."""


class Refused(EbbtideError, ValueError):
    """The head turned a request down, such as for a name that is taken."""


class NotFound(Refused, LookupError):
    """There is no such node, actor or group."""


class TaskTimeout(EbbtideError, TimeoutError):
    """A call ran past its `timeout` and was stopped."""


class PayloadTooLarge(EbbtideError):
    """An argument or a result is larger than the client's `max_payload`."""


class RemoteError(EbbtideError):
    """Stands in for an exception whose class cannot be rebuilt in the caller's process."""


class AuthError(EbbtideError):
    """One side of a connection could not prove that it holds the token."""


class VersionMismatch(EbbtideError):
    """The two sides of a connection differ in protocol or Python version."""


class ClusterUnavailable(EbbtideError, ConnectionError):
    """The head cannot be reached."""


class StoreError(EbbtideError):
    """The head's store cannot be used."""


class ConfigError(EbbtideError, ValueError):
    """A configuration file cannot be used."""


class SchedulingWarning(UserWarning):
    """Work is waiting for something that may need a person's attention."""
