"""Stateless tensor operations."""
