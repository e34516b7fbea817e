"""Speed and memory runs. Each is `python -m perf.NAME` from the root of the checkout."""
