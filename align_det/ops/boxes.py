"""Box geometry and batched indexing. Boxes are (..., 4) xyxy, points are (..., 2) xy, and leading axes broadcast."""

import torch
from torch import Tensor

from align_det.ops.host import can_sync

EPSILON = torch.finfo(torch.float32).eps


def get_box_centers(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def get_box_sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def compute_box_areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def boxes_from_centers(centers: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centers - sizes / 2, centers + sizes / 2], dim=-1)


def xyxy_to_cxcywh(boxes: Tensor) -> Tensor:
    return torch.cat([get_box_centers(boxes), get_box_sizes(boxes)], dim=-1)


def cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    return boxes_from_centers(boxes[..., :2], boxes[..., 2:])


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip `boxes` to (..., 2) `image_sizes`, given as width, height."""
    return boxes.clamp(min=0).minimum(image_sizes.tile(2))


def apply_affine_to_boxes(boxes: Tensor, matrix: Tensor) -> Tensor:
    """Return the axis-aligned boxes that enclose `boxes` after the (..., 2, 3) affine transform `matrix`."""
    linear = matrix[..., :2]  # applied element-wise, since autocast would run a matmul in 16 bits
    centers = (get_box_centers(boxes).unsqueeze(-2) * linear).sum(-1) + matrix[..., 2]
    return boxes_from_centers(centers, (get_box_sizes(boxes).abs().unsqueeze(-2) * linear.abs()).sum(-1))


def compute_side_distances(points: Tensor, boxes: Tensor) -> Tensor:
    """Compute the distances to the left, top, right and bottom sides. Each is negative beyond its side."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], dim=-1)


def boxes_from_distances(points: Tensor, distances: Tensor) -> Tensor:
    """Invert `compute_side_distances`."""
    return torch.cat([points - distances[..., :2], points + distances[..., 2:]], dim=-1)


def compute_anchor_deltas(anchors: Tensor, boxes: Tensor) -> Tensor:
    """Compute the unweighted R-CNN regression targets (dx, dy, dw, dh)."""
    shifts = (get_box_centers(boxes) - get_box_centers(anchors)) / get_box_sizes(anchors)
    return torch.cat([shifts, (get_box_sizes(boxes) / get_box_sizes(anchors)).log()], -1)


def compute_centerness(points: Tensor, boxes: Tensor) -> Tensor:
    """Compute FCOS's centerness: 1 at the box center, 0 on its sides, and undefined outside it."""
    left_top, right_bottom = compute_side_distances(points, boxes).split(2, dim=-1)
    return (left_top.minimum(right_bottom) / left_top.maximum(right_bottom)).prod(-1).sqrt()


def compute_intersection(a: Tensor, b: Tensor) -> Tensor:
    ax1, ay1, ax2, ay2 = _unbind_coordinates(a)
    bx1, by1, bx2, by2 = _unbind_coordinates(b)
    width = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    height = torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0)
    return width * height


def iou(a: Tensor, b: Tensor, smoothing: float = 0.0) -> Tensor:
    """Compute the intersection over union.

    Args:
        a, b: boxes whose leading axes broadcast. Pass (G, 1, 4) and (N, 4) for all pairs.
        smoothing: added to the union, as in DETR variants. If 0, the union is clamped to EPSILON instead.
    """
    intersection, union = _compute_intersection_and_union(a, b)
    return intersection / _stabilize_divisor(union, smoothing)


def generalized_iou(a: Tensor, b: Tensor, smoothing: float = 0.0) -> Tensor:
    """Compute GIoU = IoU - (hull - union) / hull, where the hull is the smallest enclosing box. See `iou`."""
    intersection, union = _compute_intersection_and_union(a, b)
    ax1, ay1, ax2, ay2 = _unbind_coordinates(a)
    bx1, by1, bx2, by2 = _unbind_coordinates(b)
    hull = (torch.maximum(ax2, bx2) - torch.minimum(ax1, bx1)) * (torch.maximum(ay2, by2) - torch.minimum(ay1, by1))
    return intersection / _stabilize_divisor(union, smoothing) - (hull - union) / _stabilize_divisor(hull, smoothing)


def batched_gather(values: Tensor, index: Tensor) -> Tensor:
    """Return values[b, index[b]] for each b: (B, N, *rest) and (B, *shape) give (B, *shape, *rest)."""
    rest = values.shape[2:]
    flat_index = index.reshape(len(index), -1, *[1] * len(rest)).expand(-1, -1, *rest)
    return values.gather(1, flat_index).view(*index.shape, *rest)


def get_covering_indices(mask: Tensor) -> tuple[Tensor, ...]:
    """Return `mask.nonzero(as_tuple=True)` if that needs no sync, and otherwise all indices, for the caller to mask."""
    if can_sync(mask):
        return mask.nonzero(as_tuple=True)
    axes = [torch.arange(size, device=mask.device) for size in mask.shape]
    return tuple(axis.flatten() for axis in torch.meshgrid(axes, indexing="ij"))


def _stabilize_divisor(area: Tensor, smoothing: float) -> Tensor:
    return area + smoothing if smoothing else area.clamp(min=EPSILON)


def _unbind_coordinates(boxes: Tensor) -> tuple[Tensor, ...]:
    # With one contiguous tensor per coordinate, pairwise calls vectorize and allocate no (..., 2) temporaries.
    return boxes.movedim(-1, 0).contiguous().unbind()


def _compute_intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    intersection = compute_intersection(a, b)
    return intersection, (compute_box_areas(a) + compute_box_areas(b)).sub_(intersection)
