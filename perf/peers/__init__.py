"""This loader beside the fastest CPU loaders that people use instead."""
