"""One pass over the data: its order, its iterator, and the position that a checkpoint holds."""
