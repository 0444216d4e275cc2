"""Images with hundreds of objects, from training to the exported file."""

import numpy as np
import onnxruntime
import pytest
import torch
from detectron2 import modeling
from detectron2.config import get_cfg
from detectron2.structures import Boxes
from torchvision.ops import batched_nms, clip_boxes_to_image

from align_det import Detector
from align_det.config import Settings, apply_overrides, get_detector_config, load_config, to_primitive_config
from align_det.config.resolve import derive_limits
from align_det.data import Split
from align_det.data.datasets.digits import DIGIT_NAMES
from align_det.data.datasets.split import make_annotation
from align_det.evaluation.evaluator import COCO_IDS
from align_det.modeling.meta_arch.base import Limits
from tests.commands.helpers import EXACT, read_json, run_cli, write_coco_split
from tests.config.rules import apply_rules
from tests.data.writers import make_random_image
from tests.helpers import assert_same_detections, get_error_message
from tests.inference.models import METHODS, OTHERS, write_checkpoint
from tests.training.runs import build_method_args, load_run_checkpoint

IMAGE = make_random_image(0, (96, 96))


def load_detector(file, **options):
    return Detector.load(file, precision="fp32", device="cpu", **options)


def store_threshold(file, threshold):
    torch.save(torch.load(file) | {"metrics": {"best_f1/threshold": threshold}}, file)
    return file


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Return a checkpoint with hundreds of detections above its threshold, and those from reference NMS."""
    file = write_checkpoint("tood", tmp_path_factory.mktemp("model") / "model.pth")
    detector = load_detector(file)
    candidates = detector.model([detector.prepare(IMAGE)])[0]["candidates"]
    classes = torch.arange(10).repeat_interleave(len(candidates.boxes))
    scores = torch.cat([candidates.get_class_scores(chunk) for chunk in classes.chunk(10)])
    boxes = candidates.boxes.repeat(10, 1)
    kept = batched_nms(boxes, scores, classes, 0.6)
    boxes = clip_boxes_to_image(boxes, (96, 96))
    kept = kept[Boxes(boxes[kept]).nonempty()]
    threshold = int(100 * scores[kept[299]]) / 100
    kept = kept[scores[kept] >= threshold]
    return store_threshold(file, threshold), (boxes[kept], scores[kept], classes[kept])


def test_predict_crowded_image_keeps_all_above_threshold_or_limit(crowded, tmp_path, capsys):
    file, expected = crowded
    assert len(expected[0]) >= 300
    assert_same_detections(load_detector(file)(IMAGE), *expected)
    IMAGE.save(image := tmp_path / "crowd.png")
    run_cli("predict", file, image, "--output", tmp_path, "--no-draw", *EXACT)
    assert f"Detected {len(expected[0])} objects" in capsys.readouterr().out
    run_cli("predict", file, image, "--output", tmp_path, "--no-draw", "--max-detections", "7", *EXACT)
    assert "1 of the images reached the limit of 7" in capsys.readouterr().out
    assert [row["score"] for row in read_json(tmp_path / "detections.json")] == pytest.approx(expected[1][:7].tolist())


def test_detector_max_detections_truncates_detections(crowded):
    file, expected = crowded
    assert_same_detections(
        load_detector(file, max_detections=150, score_threshold=0)(IMAGE), *(x[:150] for x in expected)
    )


def test_detector_zero_max_detections_raises_user_error(crowded):
    assert "at least 1" in get_error_message(load_detector, crowded[0], max_detections=0)


def test_detector_lowered_threshold_keeps_all_above_it(crowded):
    file, expected = crowded
    detector = load_detector(file, score_threshold=0.99)
    detector.score_threshold = detector.trained.best_threshold
    assert_same_detections(detector(IMAGE), *expected)


def test_detector_explicit_training_limit_is_kept(crowded, tmp_path):
    content = torch.load(crowded[0])
    content["config"]["model"]["postprocessor"]["max_detections"] = 120
    torch.save(content, tmp_path / "model.pth")
    assert len(load_detector(tmp_path / "model.pth")(IMAGE)) == 120


@pytest.mark.parametrize(("stored", "kept"), [(100, 300), (40, 40)])
def test_detector_format_1_default_limit_is_not_explicit(stored, kept, tmp_path):
    content = torch.load(write_checkpoint("rank_detr", tmp_path / "model.pth")) | {"format_version": 1}
    content["config"]["model"]["postprocessor"]["max_detections"] = stored
    content["config"]["train"]["recipe"] = {"batch_size": 16, "num_classes": 10}
    torch.save(content, tmp_path / "model.pth")
    assert (
        len(load_detector(tmp_path / "model.pth", score_threshold=1e-9)(IMAGE)) == kept
    )  # of 30 queries and 10 classes


def test_multi_scale_crowded_image_keeps_all_above_threshold(crowded):
    options = {"multi_scale": True, "image_size": 32}
    best = load_detector(crowded[0], score_threshold=0, **options)(IMAGE)
    assert len(best) == 300
    assert len(load_detector(crowded[0], score_threshold=0.9 * best.scores[-1].item(), **options)(IMAGE)) > 300


def test_evaluate_crowded_data_raises_and_reports_limits(crowded, tmp_path):
    file, (boxes, _, classes) = crowded
    objects = [(DIGIT_NAMES[class_id], box) for class_id, box in zip(classes.tolist(), boxes.tolist(), strict=True)]
    data = write_coco_split(tmp_path / "data", "val", IMAGE, {name: n for n, name in enumerate(DIGIT_NAMES)}, objects)

    def run_evaluate(*options):
        run_cli("evaluate", file, "--data", data, "--output", tmp_path, *options, *EXACT)
        return read_json(next(tmp_path.glob("*_val/metrics.json")))

    metrics = run_evaluate()
    assert metrics["bbox/AP"] == pytest.approx(100)
    assert metrics["best_f1/recall"] == pytest.approx(100)
    assert metrics["best_f1/threshold"] == load_detector(file).score_threshold
    assert metrics["bbox/max_detections"] == metrics["model/max_detections"] >= 1.5 * len(objects)
    metrics = run_evaluate("--max-detections", "100")
    assert metrics["best_f1/recall"] == pytest.approx(100 * 100 / len(objects))
    assert metrics["bbox/max_detections"] == metrics["model/max_detections"] == 100


def test_export_crowded_image_matches_detector(crowded, tmp_path):
    file, expected = crowded
    run_cli("export", file, "--output", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    instances = load_detector(file)(IMAGE)
    assert len(instances) == len(expected[0])
    assert_same_detections(instances, *map(torch.from_numpy, session.run(None, {"image": np.asarray(IMAGE)})))
    assert float(session.get_modelmeta().custom_metadata_map["score_threshold"]) == load_detector(file).score_threshold


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 5])
@pytest.mark.parametrize("name", [*METHODS, *OTHERS])
def test_export_any_model_applies_score_threshold(name, count, tmp_path):
    file = write_checkpoint(name, tmp_path / "model.pth")
    scores = [1.0, *load_detector(file, score_threshold=0)(IMAGE).scores.tolist()]
    run_cli("export", store_threshold(file, sum(scores[count : count + 2]) / 2), "--output", tmp_path / "model.onnx")
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": np.asarray(IMAGE)})
    assert [len(output) for output in outputs] == [count] * len(outputs)
    if count:
        assert_same_detections(load_detector(file)(IMAGE), *map(torch.from_numpy, outputs[:3]))


def derive_config(config, objects, *overrides, classes=("cell",), resumed=None):
    cfg = load_config(config)
    settings = Settings(cfg, apply_overrides(cfg, overrides))
    split = Split("data", classes, [{"annotations": [make_annotation([0, 0, 9, 9], 0)] * objects}])
    apply_rules(settings, derive_limits, train_split=split, val_split=split, resumed_config=resumed)
    return cfg


@pytest.mark.parametrize("config", ["finetune/best", "finetune/consistent_teacher_R18"])
def test_derive_limits_dense_detector_scales_with_object_count(config):
    limits = get_detector_config(derive_config(config, 300).model).postprocessor
    assert limits.max_detections == 500
    assert limits.pairs_per_level == 10_000
    assert to_primitive_config(derive_config(config, 60)) == to_primitive_config(load_config(config))


def test_derive_limits_queries_and_proposals_scale_with_object_count():
    detr, rcnn = derive_config("finetune/rank_detr_R18", 300).model, derive_config("fpn_faster_rcnn_R50_1x", 1000).model
    assert detr.decoder.num_queries == 500
    assert detr.postprocessor.max_detections == 500
    assert rcnn.roi_heads.box_predictor.test_topk_per_image == 1500
    assert rcnn.proposal_generator.post_nms_topk == [6000, 6000]


@pytest.mark.parametrize("config", ["tood_R50_1x", "rank_detr_R50_12ep", "augfpn_faster_rcnn_R50_1x"])
def test_derive_limits_published_recipe_on_coco_is_unchanged(config):
    assert to_primitive_config(derive_config(config, 93, classes=tuple(COCO_IDS))) == to_primitive_config(
        load_config(config)
    )


def test_derive_limits_explicit_limit_is_kept():
    config = "finetune/rank_detr_R18"
    assert (
        derive_config(config, 300, "model.postprocessor.max_detections=100").model.postprocessor.max_detections == 100
    )


def test_derive_limits_resumed_run_keeps_num_queries():
    config = "finetune/rank_detr_R18"
    for previous_num_objects, queries in [(10, 100), (200, 300)]:
        resumed = derive_config(
            config, 300, resumed=to_primitive_config(derive_config(config, previous_num_objects))
        ).model
        assert resumed.decoder.num_queries == queries
        assert resumed.postprocessor.max_detections == 500


def test_train_derived_num_queries_survives_resume_and_eval_only(tmp_path):
    objects = [("cell", (x, y, x + 7, y + 7)) for x in range(0, 96, 8) for y in range(0, 80, 8)]
    for seed, split in enumerate(["train", "val"]):
        data = write_coco_split(tmp_path / "data", split, make_random_image(seed, (96, 96)), {"cell": 1}, objects)
    run = tmp_path / "run"
    arguments = [x for x in build_method_args("rank_detr", data, run) if ".num_queries=" not in x]
    for options in (["train.max_iter=1"], ["train.max_iter=2", "--resume"], ["--eval-only"]):
        run_cli("train", *arguments, "--batch-size", "1", *options)
    assert load_run_checkpoint(run)["config"]["model"]["decoder"]["num_queries"] == 200
    for metrics in (load_run_checkpoint(run, "model_best.pth")["metrics"], read_json(run / "evaluation/metrics.json")):
        assert metrics["bbox/max_detections"] == metrics["model/max_detections"] == 200


@pytest.mark.parametrize("name", ["OTAFCOS", "TOOD", "AugFPNRetinaNet", "ConsistentTeacher", "RankDETR"])
def test_build_model_yacs_test_settings_set_limits(name):
    cfg = get_cfg()
    cfg.MODEL.META_ARCHITECTURE, cfg.MODEL.DEVICE, cfg.TEST.DETECTIONS_PER_IMAGE = name, "cpu", 7
    cfg.MODEL.RESNETS.update(DEPTH=18, RES2_OUT_CHANNELS=64, OUT_FEATURES=["res3", "res4", "res5"])
    cfg.MODEL.RETINANET.update(SCORE_THRESH_TEST=0.2, NMS_THRESH_TEST=0.3, TOPK_CANDIDATES_TEST=40)
    if name == "RankDETR":
        assert modeling.build_model(cfg).limits == Limits(7, 0.2)
    else:
        cfg.MODEL.BACKBONE.NAME = "build_retinanet_resnet_fpn_backbone"
        cfg.MODEL.FPN.IN_FEATURES = cfg.MODEL.RESNETS.OUT_FEATURES
        model = modeling.build_model(cfg).predictor
        assert model.limits == Limits(7, 0.2, 40)
        assert model.postprocessor.nms_threshold == 0.3
