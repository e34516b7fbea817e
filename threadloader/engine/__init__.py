"""When work runs: the threads, the bounded window, order, shutdown, pacing and statistics."""
