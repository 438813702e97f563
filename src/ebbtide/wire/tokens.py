"""Where a process finds its cluster. Whoever holds the token can run code on every node."""

import os

TOKEN_VARIABLE = "EBBTIDE_TOKEN"
ADDRESS_VARIABLE = "EBBTIDE_ADDRESS"


def new_token() -> str:
    return os.urandom(24).hex()
