"""Starting and stopping nodes through providers."""
