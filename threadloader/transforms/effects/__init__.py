"""Augmentations with their parameters drawn, and the ways to carry them out.

`pillow` and `tensors` do what torchvision does to a PIL image and to a tensor. `deferred` gives
either result faster: in the kernel where it can, and otherwise through `opencv`.
"""
