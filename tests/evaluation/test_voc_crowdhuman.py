import json

import numpy as np
import pytest
import torch
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
from PIL import Image

from align_det.data import load_split
from align_det.data.dataset_mapper import DatasetMapper
from align_det.evaluation import CrowdHumanEvaluator, VOCEvaluator
from align_det.evaluation.voc_crowdhuman import rank_detections
from align_det.structures import IGNORED
from tests.data.writers import write_crowdhuman
from tests.evaluation.test_coco_evaluation import make_output
from tests.helpers import GOLDEN, assert_close, build_model, make_random_boxes


def test_crowdhuman_evaluator_matches_golden(tmp_path):
    values = np.load(GOLDEN / "ota/crowdhuman.npz")
    (tmp_path / "Images").mkdir()
    (tmp_path / "annotation_val.odgt").write_bytes(b"\n".join(line.strip() for line in values["odgt"]))
    names = [json.loads(line)["ID"] for line in values["odgt"]]
    for name, (height, width) in zip(names, values["image_sizes"], strict=True):
        Image.new("L", (width, height)).save(tmp_path / f"Images/{name}.jpg")

    evaluator = CrowdHumanEvaluator(dataset=load_split(str(tmp_path), "val"))
    for line, name in enumerate(names):
        in_image = values["det_image"] == line
        output = make_output(values["det_boxes"][in_image], values["det_scores"][in_image], [0] * in_image.sum())
        evaluator.process([{"image_id": name}], [output])
    assert evaluator.count_gt_per_class().tolist() == [values["num_gt"]]
    assert np.array_equal(
        rank_detections(list(evaluator.image_results.values()))[1:], [values["ranked_scores"], values["ranked_is_tp"]]
    )
    expected = {name: 100 * values[name.lower()] for name in ("MR", "AP", "recall")}
    assert evaluator.evaluate()["crowdhuman"] == pytest.approx(expected, abs=100 * 1e-6)


def test_voc_evaluator_matches_detectron2(tmp_path, monkeypatch):
    monkeypatch.setattr(np, "bool", bool, raising=False)  # Detectron2 0.6 predates its removal
    torch.manual_seed(0)
    outputs, lines = [], {"a": [], "b": []}
    for image in range(12):
        Image.new("L", (200, 160), image).save(tmp_path / f"{image:02}.png")
        boxes, classes = make_random_boxes(6, (160, 200), (30, 90)).round(), torch.randint(2, (6,))
        tags = "<name>{}</name><pose/><truncated>0</truncated><difficult>{:d}</difficult>"
        tags += "<bndbox><xmin>{:.0f}</xmin><ymin>{:.0f}</ymin><xmax>{:.0f}</xmax><ymax>{:.0f}</ymax></bndbox>"
        voc_offset = torch.tensor([1, 1, 0, 0])
        objects = (tags.format("ab"[classes[n]], n == 0, *(boxes[n] + voc_offset).tolist()) for n in range(6))
        body = "".join(f"<object>{x}</object>" for x in objects)
        (tmp_path / f"{image:02}.xml").write_text(f"<annotation>{body}</annotation>")

        boxes, classes, scores = boxes.repeat(2, 1) + 8 * torch.randn(12, 4), classes.repeat(2), torch.rand(12)
        outputs.append(make_output(boxes, scores, classes))
        for box, class_id, score in zip((boxes + voc_offset).tolist(), classes, scores.tolist(), strict=True):
            lines["ab"[class_id]].append(" ".join(map(str, [f"{image:02}", score, *box])))
    for name, text in [*lines.items(), ("list", [f"{image:02}" for image in range(12)])]:
        (tmp_path / f"{name}.txt").write_text("\n".join(text))

    split = load_split(str(tmp_path), "all")
    evaluator = VOCEvaluator(dataset=split)
    evaluator.process(split.records, outputs)
    files = f"{tmp_path}/{{}}.txt", f"{tmp_path}/{{}}.xml", f"{tmp_path}/list.txt"
    for metric, use_07_metric in [("AP50", False), ("AP50_2007", True)]:
        expected = np.mean([voc_eval(*files, name, use_07_metric=use_07_metric)[2] for name in "ab"])
        assert 0.3 < expected < 0.9
        assert evaluator.evaluate()["voc"][metric] == pytest.approx(100 * expected)


def test_criterion_ignored_region_anchors_get_zero_gradient(tmp_path):
    person, region = {"tag": "person", "fbox": [2, 2, 14, 40]}, {"fbox": [20, 4, 18, 24]}
    gt_boxes = [[person, region | {"tag": "mask", "extra": {"ignore": 1}}], [person, region | {"tag": "person"}]]
    write_crowdhuman(tmp_path, [json.dumps({"ID": name, "gtboxes": x}) for name, x in zip("ac", gt_boxes, strict=True)])
    samples = list(map(DatasetMapper([], "RGB", with_labels=True), load_split(str(tmp_path), "train").records))
    assert samples[0]["instances"].gt_boxes.tensor.tolist() == [[2, 2, 16, 32]]

    model = build_model("demo", "model.num_classes=1").eval()
    predictions = model.outputs(model.collate_images(samples[:1]))
    as_ignored, as_person = (model.assign(predictions, model.collate([sample])) for sample in samples)
    targets = model.collate(samples[:1]).targets
    in_region = as_person.matched == 1
    assert in_region.any()
    assert torch.equal(as_ignored.matched, as_person.matched.masked_fill(in_region, IGNORED))
    outputs = predictions.logits, predictions.boxes, predictions.quality_logits
    for gradient in torch.autograd.grad(sum(model.criterion(predictions, targets, as_ignored).values()), outputs):
        assert_close(gradient[in_region], torch.zeros_like(gradient[in_region]))
        assert gradient[as_ignored.positive].any()
