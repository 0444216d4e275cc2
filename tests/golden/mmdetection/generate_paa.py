"""Generate paa.npz by running MMDetection's PAA head on random outputs. ../README.md gives the environment."""

import numpy as np
import torch
from mmengine.structures import InstanceData

from tests.golden.mmdetection.cases import GOLDEN_DIRECTORY
from tests.golden.mmdetection.generate import MODELS, Config, Path, mmdet, register_all_modules

SIZES, GT_COUNTS, NUM_CLASSES = [(160, 224), (160, 224), (96, 128), (160, 224)], [30, 4, 3, 0], 4


def flatten_levels(maps):
    return torch.cat([level.flatten(2).mT for level in maps], dim=1)


if __name__ == "__main__":
    register_all_modules()
    torch.manual_seed(0)
    model = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs/paa/paa_r50_fpn_1x_coco.py").model
    head = MODELS.build(model.bbox_head | {"num_classes": NUM_CLASSES, "train_cfg": model.train_cfg})
    shapes = [(-(-160 // stride), -(-224 // stride)) for stride in (8, 16, 32, 64, 128)]
    logits, deltas, quality = ([2 * torch.randn(4, width, *shape) for shape in shapes] for width in (NUM_CLASSES, 4, 1))
    logits, ground_truth = [level - 3 for level in logits], []
    for count, size in zip(GT_COUNTS, SIZES, strict=True):
        sides = torch.empty(count, 2).uniform_(np.log(20), np.log(size[0])).exp()
        corners = torch.rand(count, 2) * (torch.tensor(size[::-1]) - sides)
        boxes = torch.cat([corners, corners + sides], dim=1)
        ground_truth.append(InstanceData(bboxes=boxes, labels=torch.randint(NUM_CLASSES, (count,))))

    matched, reassign = [], head.paa_reassign

    def record_reassignment(losses, labels, label_weights, box_weights, candidates, gt_indices, anchors):
        result = reassign(losses, labels, label_weights, box_weights, candidates, gt_indices, anchors)
        box = torch.full_like(labels, -1).index_put((candidates,), gt_indices)
        matched.append(box.where(result[0] < NUM_CLASSES, -1).where(result[1] > 0, -2))
        return result

    head.paa_reassign = record_reassignment
    losses = head.loss_by_feat(logits, deltas, quality, ground_truth, [{"img_shape": x, "pad_shape": x} for x in SIZES])
    values = {
        "logits": flatten_levels(logits),
        "deltas": flatten_levels(deltas),
        "quality": flatten_levels(quality),
        "matched": torch.stack(matched),
    }
    values |= {f"gt_{name}_{i}": image[name] for i, image in enumerate(ground_truth) for name in ("bboxes", "labels")}
    np.savez_compressed(GOLDEN_DIRECTORY / "paa", **values, **losses, sizes=SIZES)
