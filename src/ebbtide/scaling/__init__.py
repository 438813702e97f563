"""Pure decisions on which nodes should exist."""
