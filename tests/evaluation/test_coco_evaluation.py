import pytest
import torch
from detectron2.structures import Boxes, Instances
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from align_det.data import Split, load_split
from align_det.data.datasets.split import make_annotation
from align_det.evaluation import APEvaluator
from tests.helpers import get_shared_data


def make_output(boxes, scores, classes):
    boxes, classes = Boxes(torch.as_tensor(boxes).reshape(-1, 4)), torch.as_tensor(classes, dtype=torch.int64)
    return {"instances": Instances((0, 0), pred_boxes=boxes, scores=torch.as_tensor(scores), pred_classes=classes)}


def evaluate_boxes(split, outputs):
    evaluator = APEvaluator(dataset=split)
    evaluator.process(split.records, outputs)
    return evaluator.evaluate()["bbox"]


def make_split(*labels):
    return Split("labels", ("cat", "dog", "bird"), [{"image_id": "a", "annotations": list(labels)}])


def test_ap_evaluator_class_without_gt_is_omitted():
    split = make_split(make_annotation([0, 0, 20, 20], 0), make_annotation([30, 30, 50, 50], 1))
    results = evaluate_boxes(split, [make_output([0.0, 0, 20, 20], [0.9], [0])])
    assert results.pop("max_detections") == 100
    overall = dict.fromkeys(["AP", "AP50", "AP75", "APs", "AR1", "AR10", "AR100", "AR", "ARs"], 50)
    assert results == pytest.approx(overall | {"AP-cat": 100, "AP-dog": 0})


def test_ap_evaluator_300_objects_raises_max_detections():
    boxes = [[10.0 * index, 0, 10 * index + 9, 9] for index in range(300)]
    results = evaluate_boxes(
        make_split(*(make_annotation(box, 0) for box in boxes)), [make_output(boxes, [0.9] * 300, [0] * 300)]
    )
    assert results["AP"] == pytest.approx(100)
    assert results["AP-cat"] == pytest.approx(100)
    assert results["max_detections"] == 500
    assert [results[name] for name in ("AR1", "AR10", "AR100", "AR")] == pytest.approx([1 / 3, 10 / 3, 100 / 3, 100])


def test_ap_evaluator_without_detections_returns_zero():
    assert evaluate_boxes(make_split(make_annotation([0, 0, 20, 20], 0)), [make_output([], [], [])])["AP"] == 0


@pytest.mark.parametrize("num_detections", [1, 2])
def test_ap_evaluator_difficult_object_is_ignored(num_detections):
    boxes = [[0.0, 0, 20, 20], [30, 30, 50, 50]]
    split = make_split(make_annotation(boxes[0], 0), make_annotation(boxes[1], 0, difficult=True))
    assert evaluate_boxes(
        split, [make_output(boxes[:num_detections], [0.5, 0.9][:num_detections], [0] * num_detections)]
    )["AP"] == pytest.approx(100)


def test_ap_evaluator_coco_sample_matches_pycocotools():
    root = get_shared_data("coco_sample")
    split, coco_gt = load_split(str(root), "val"), COCO(root / "annotations/instances_val2017.json")
    category_ids, outputs, results = sorted(coco_gt.getCatIds()), [], []
    torch.manual_seed(0)
    for record in split.records:
        labels = record["annotations"] * 2
        boxes = torch.tensor([label["bbox"] for label in labels]).reshape(-1, 4)
        boxes += 0.08 * torch.randn_like(boxes) * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        scores, classes = torch.rand(len(boxes)), [label["category_id"] for label in labels]
        outputs.append(make_output(boxes, scores, classes))
        for (x1, y1, x2, y2), value, class_id in zip(boxes.tolist(), scores.tolist(), classes, strict=True):
            entry = {"image_id": record["image_id"], "category_id": category_ids[class_id], "score": value}
            results.append(entry | {"bbox": [x1, y1, x2 - x1, y2 - y1]})

    coco_eval = COCOeval(coco_gt, coco_gt.loadRes(results), "bbox")
    coco_eval.evaluate()
    coco_eval.accumulate()
    coco_eval.summarize()
    names = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
    actual = evaluate_boxes(split, outputs)
    assert [actual[name] for name in names] == pytest.approx(100 * coco_eval.stats, abs=1e-9)


def test_ap_evaluator_with_masks_uses_mask_iou():
    label = make_annotation([0, 0, 20, 20], 0, segmentation=[[0, 0, 20, 0, 20, 10, 0, 10]])
    split = Split("labels", ("cat",), [{"image_id": 1, "height": 30, "width": 40, "annotations": [label]}], True)
    output = make_output([0.0, 0, 20, 20], [0.9], [0])
    output["instances"].pred_masks = torch.zeros(1, 30, 40, dtype=torch.bool)
    output["instances"].pred_masks[0, :16, :20] = True  # an IoU of 0.625, which passes three of the ten thresholds
    evaluator = APEvaluator(dataset=split)
    evaluator.process(split.records, [output])
    assert {task: results["AP"] for task, results in evaluator.evaluate().items()} == pytest.approx(
        {"bbox": 100, "segm": 30}
    )
