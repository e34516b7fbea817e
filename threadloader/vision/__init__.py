"""Pixels: transforms, their translation into a plan, the decoders and the C kernel."""
