"""What comes next in an epoch: samplers, shards, and the saved state."""
