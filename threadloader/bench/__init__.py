"""Side-by-side measurement of loaders, for `python -m threadloader bench` and perf/. Private."""


class BenchError(Exception):
    """A run cannot go on, for a reason that the message gives in the user's terms."""
