"""`verify`: runs a dataset on torch's worker processes and on threads, and compares the batches."""
