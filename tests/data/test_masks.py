import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks, PolygonMasks
from PIL import Image
from pycocotools import mask as rle

from align_det.data import ColorJitter, RandomFlip, Resize, ZoomAndShift, load_split
from align_det.data.dataset_mapper import DatasetMapper
from align_det.data.datasets.split import make_annotation
from tests.helpers import get_error_message

TRIANGLE = [[60, 30, 130, 30, 130, 90]]
ENCODED = rle.frPyObjects(TRIANGLE, 120, 200)[0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("masks", [[TRIANGLE], [ENCODED], [ENCODED, TRIANGLE]], ids=["polygon", "rle", "both"])
def test_dataset_mapper_with_augmentations_keeps_masks_on_objects(tmp_path, masks, seed):
    Image.fromarray(255 * rle.decode(ENCODED)).save(tmp_path / "a.png")
    labels = [make_annotation([60, 30, 130, 90], 0, segmentation=mask) for mask in masks]
    record = {"file_name": tmp_path / "a.png", "width": 200, "height": 120, "annotations": labels}
    augmentations = [Resize(160, antialias=False), RandomFlip(), ZoomAndShift(), ColorJitter()]
    np.random.seed(seed)
    sample = DatasetMapper(augmentations, "RGB", with_labels=True, with_masks=True)(record)

    foreground, gt_masks = sample["image"][0] > 170, sample["instances"].gt_masks
    gt_masks = (
        BitMasks.from_polygon_masks(gt_masks, *foreground.shape) if isinstance(gt_masks, PolygonMasks) else gt_masks
    )
    assert len(gt_masks) == len(masks)
    assert torch.all((gt_masks.tensor & foreground).sum((1, 2)) / (gt_masks.tensor | foreground).sum((1, 2)) > 0.9)


def test_load_split_masks_missing_raises_user_error(digits):
    assert "train.json: has no masks" in get_error_message(load_split, str(digits), "train", masks=True)
