"""Augmentations with their parameters drawn, and three ways to carry them out.

`pillow` and `tensors` do what torchvision does to a PIL image and to a tensor. `pixels` gives
either result faster on uint8 arrays; it needs OpenCV, so it is imported only when a plan uses it.
"""
