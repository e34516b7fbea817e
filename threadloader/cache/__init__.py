"""The memory behind `cache=`: its size, its index, and what it admits. `vision/` fills it."""
