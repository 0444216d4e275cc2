"""Visualizations of boxes, label assignments and metrics."""

from align_det.visualization.boxes import draw_batch, draw_boxes, draw_detections, make_image_grid

__all__ = ["draw_batch", "draw_boxes", "draw_detections", "make_image_grid"]
