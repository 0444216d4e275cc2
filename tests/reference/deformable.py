"""Reference deformable attention: sample every level with grid_sample, and take the weighted sum."""

import torch
import torch.nn.functional as F


def reference_attention(value, shapes, positions, weights):
    images, queries, heads = weights.shape[:3]
    samples = []
    for level, tokens in enumerate(value.split([rows * columns for rows, columns in shapes], dim=1)):
        maps = tokens.permute(0, 2, 3, 1).reshape(images * heads, -1, *shapes[level])
        grid = (2 * positions[:, :, :, level] + 1) / positions.new_tensor(shapes[level][::-1]) - 1
        samples.append(F.grid_sample(maps, grid.transpose(1, 2).flatten(0, 1), align_corners=False))
    weighted = torch.cat(samples, dim=-1) * weights.transpose(1, 2).reshape(images * heads, 1, queries, -1)
    return weighted.sum(-1).view(images, -1, queries).mT
