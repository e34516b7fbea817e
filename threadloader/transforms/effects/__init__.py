"""Augmentations with their parameters drawn, carried out on a PIL image or on a tensor."""
