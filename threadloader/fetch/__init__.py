"""How a worker makes one batch: sample by sample, from a stream, or whole."""
