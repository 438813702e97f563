import signal


def describe_exit(code: int) -> str:
    """How a process ended, from a return code that is negative for a signal."""
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
