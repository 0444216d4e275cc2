"""Augmentations and mosaics."""
