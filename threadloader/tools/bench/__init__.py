"""Side-by-side measurement of loaders, for `python -m threadloader bench` and perf/. Private."""


class BenchError(Exception):
    """Ends a benchmark, with a message for the user."""
