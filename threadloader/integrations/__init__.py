"""Puts loaders that other code builds, or rebuilds, on threads."""
