"""Reference OTA assignment, dense as published: one image, every pair, every class, log-domain Sinkhorn."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torchvision.ops import box_iou, sigmoid_focal_loss

FLOAT32_EPSILON = 2.0**-23


def dense_ota(grid, logits, predicted, boxes, classes, radius=2.5, fixed_k=None, dtype=torch.float32):
    num_locations, num_classes = logits.shape
    offsets = grid.points - (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    sides = torch.cat([grid.points - boxes[:, None, :2], boxes[:, None, 2:] - grid.points], dim=-1)
    candidates = sides.amin(-1) > 0.01
    if radius is not None:
        candidates &= offsets.abs().amax(-1) < radius * grid.strides
    iou = box_iou(boxes, predicted)

    pairwise_shape = (len(boxes), num_locations, num_classes)
    labels = F.one_hot(classes, num_classes).float()[:, None]
    class_cost = sigmoid_focal_loss(logits.expand(pairwise_shape), labels.expand(pairwise_shape)).sum(-1)
    background_cost = sigmoid_focal_loss(logits, torch.zeros_like(logits)).sum(-1)
    cost = (class_cost - 1.5 * iou.clamp(min=FLOAT32_EPSILON).log()).to(dtype) + 1e6 * ~candidates
    cost = torch.cat([cost, background_cost[None].to(dtype)])

    k = (iou * candidates).topk(20).values.sum(1).floor().clamp(min=1)
    k = k if fixed_k is None else torch.full_like(k, fixed_k)
    supply = torch.cat([k, num_locations - k.sum(0, keepdim=True)]).to(dtype)

    u, v = torch.ones_like(supply)[:, None], torch.ones_like(cost[:1])
    for _ in range(50):
        v = v - 0.1 * ((u + v - cost) / 0.1).logsumexp(0, keepdim=True)
        u = u + 0.1 * (supply.log()[:, None] - ((u + v - cost) / 0.1).logsumexp(1, keepdim=True))
    plan = ((u + v - cost) / 0.1).exp()
    rescaled = plan / plan.amax(1, keepdim=True)
    matched = rescaled.argmax(0)
    matched[matched == len(boxes)] = -1
    return SimpleNamespace(iou=iou, cost=cost, supply=supply, plan=plan, plan_rescaled=rescaled, matched=matched)
