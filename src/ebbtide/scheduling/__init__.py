"""Pure decisions on where work runs: the ledger, the queues, placement and claims."""
