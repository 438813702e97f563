"""The process that owns the ledger and decides. It is not on the path of a call."""
