"""Puts loaders that other code builds on threads."""
