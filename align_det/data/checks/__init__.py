"""Validation of annotations and splits."""
