"""Gives a worker thread what a forked worker has: its own worker info, random state and dataset."""
