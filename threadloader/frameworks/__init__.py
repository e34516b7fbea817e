"""Patches that keep threads, options and resuming intact under Lightning, Accelerate and Opacus."""
