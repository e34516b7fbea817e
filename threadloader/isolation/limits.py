"""How much of a dataset each worker gets a copy of. The rest is shared."""

DEEP_ITEMS = 2048  # a longer container is copied, but not the items in it
SHALLOW_ITEMS = 65536  # a longer container is shared
FEW_ITEMS = 32  # a longer container holds data, and not settings or transforms
FEWEST_SHARED = 4  # a shorter container is walked even if the budget will not cover its items
# Copying delays the start of every epoch. So these are totals over all workers.
OBJECTS_IN_ALL = 60_000
POINTERS_IN_ALL = 4_000_000  # in containers that are copied at one stroke
LEAST_OBJECTS = 5000  # for each worker
ARRAY_BYTES = 16 << 20  # a larger array is shared
TOTAL_BYTES = 32 << 20  # of arrays, for each worker
