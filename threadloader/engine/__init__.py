"""Running an epoch: the iterator, prefetching, the threads, pacing and statistics."""
