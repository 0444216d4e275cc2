"""Inference with trained and exported models."""

from align_det.inference.detector import Detector

__all__ = ["Detector"]
