"""The caller's side: queues of calls, futures, and the thread that serves them."""
