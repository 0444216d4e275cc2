"""The detector protocol, and the detectors that implement it."""
