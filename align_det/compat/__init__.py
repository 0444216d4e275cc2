"""Support for Detectron2's own tools."""
