"""Patches that keep threads, options and resuming intact under Lightning and Accelerate."""
