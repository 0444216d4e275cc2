import shutil

import pytest
import torch
from PIL import Image

from align_det import Detector
from align_det.cli import main
from align_det.commands import inspect
from align_det.data import load_split
from align_det.data.dataset_mapper import DatasetMapper
from align_det.ops.boxes import compute_side_distances, iou
from tests.inference.models import METHODS, write_checkpoint


def run_inspect(model, tmp_path, data, *images):
    file = write_checkpoint(model, tmp_path / "model.pth")
    main(["inspect", str(file), *map(str, images), "--data", str(data), "--output", str(tmp_path / "out")])
    return sorted(path.name for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize("method", METHODS)
def test_inspect_each_method_draws_its_assigners(method, digits, tmp_path, monkeypatch, capsys):
    panels, draw = {}, inspect.draw_assignment
    monkeypatch.setattr(inspect, "draw_assignment", lambda *args: (panels.update([args[2:]]), draw(*args))[1])
    assert run_inspect(method, tmp_path, digits, digits / "val/00001.jpg") == [
        "00001_alignment.png",
        "00001_assignment.png",
    ]
    assert "the highest-scoring anchor has the highest IoU for" in capsys.readouterr().out

    assigner_name = {"ota": "OTA", "tood": "TAL", "augfpn": "MaxIoUAssigner", "consistent_teacher": "ASA"}.get(method)
    if assigner_name is None:
        num_objects = len(load_split(str(digits), "val").records[1]["annotations"])
        assert [len(panels[title].boxes) for title in ("Standard cost", "High-order cost")] == [num_objects] * 2
    else:
        assert [title.split()[0] for title in panels][:6] == ["FCOS", "ATSS", "PAA", "TAL", "OTA", "ASA"]
        assert (panels[f"{assigner_name} (trained with)"].gt_indices >= 0).any()
        assert isinstance(panels["FCOS"], str) == (
            method == "augfpn"
        )  # the panel explains that FCOS cannot use nine anchors


def test_object_maps_dense_model_match_predictions(digits, tmp_path):
    detector = Detector.load(write_checkpoint("tood", tmp_path / "model.pth"), device="cpu", precision="fp32")
    sample = DatasetMapper(detector.trained.augmentations, "RGB", True)(load_split(str(digits), "val").records[0])
    predictions, labels = detector.model.outputs(detector.model.collate_images([sample])), sample["instances"]
    maps = inspect._compute_object_maps(
        *inspect._assign_anchors(detector.model, sample)[1:], labels, detector.classes, torch.ones(4)
    )
    for object_maps, box, class_id in zip(maps, labels.gt_boxes.tensor, labels.gt_classes, strict=True):
        inside = compute_side_distances(predictions.grid.points, box).amin(1) > 0
        best = predictions.logits[0, :, class_id].where(inside, -torch.inf).argmax()
        assert object_maps.scores.max() == predictions.logits[0, best, class_id].sigmoid()
        assert object_maps.ious[object_maps.scores.argmax()] == iou(predictions.boxes[0, best], box)


def test_inspect_renamed_image_is_matched_by_content(digits, tmp_path):
    copy = shutil.copy(digits / "train/00002.jpg", tmp_path / "00001.jpg")
    assert len(run_inspect("ota", tmp_path, digits, copy, digits / "val/00001.jpg")) == 4
    Image.new("RGB", (64, 64)).save(copy)
    with pytest.raises(SystemExit, match=r"00001\.jpg: not in .* --data DATA"):
        run_inspect("ota", tmp_path, digits, copy)


@pytest.mark.parametrize(("model", "image", "message"), [("mask_rcnn", "val", "An R-CNN"), ("ota", "x.jpg", "missing")])
def test_inspect_invalid_input_raises_user_error(model, image, message, digits, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run_inspect(model, tmp_path, digits, digits / image)
