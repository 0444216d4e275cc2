import json

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from PIL import ExifTags, Image
from torchvision.ops import clip_boxes_to_image

from align_det import Detector
from align_det.config import build_from_config
from align_det.config.allowlist import check_targets
from align_det.config.loading import get_config, list_shipped_configs, to_primitive_config
from align_det.evaluation import MultiScale
from tests.helpers import (
    assert_close,
    assert_same_detections,
    build_official_checkpoint,
    get_error_message,
    load_golden,
)
from tests.inference.models import MODELS, write_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint("tood", tmp_path_factory.mktemp("model") / "model.pth")


@pytest.fixture(scope="module")
def detector(checkpoint):
    return Detector.load(checkpoint, score_threshold=0.0, precision="fp32", device="cpu")


def make_image(height=70, width=110, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def get_fields(instances):
    return instances.pred_boxes.tensor, instances.scores, instances.pred_classes


def test_load_official_checkpoint_matches_golden_detections(tmp_path):
    values, file = load_golden("tood/model"), tmp_path / "official.pth"
    torch.save(build_official_checkpoint("tood"), file)
    assert "Name its config" in get_error_message(Detector.load, file)
    detector = Detector.load(file, config="tood_R50_1x", image_size=160, precision="fp32", score_threshold=0.0)
    assert detector.classes[:2] == ["person", "bicycle"]
    assert detector.trained.category_ids[-1] == 90
    for i, instances in enumerate(detector(list(values["images"].numpy()))):
        boxes = clip_boxes_to_image(values[f"det_boxes_{i}"], (160, 224))
        assert_same_detections(instances, boxes, values[f"det_scores_{i}"], values[f"det_classes_{i}"])


@pytest.mark.parametrize("name", MODELS)
def test_load_stripped_model_matches_original(name, tmp_path):
    file = write_checkpoint(name, tmp_path / "model.pth")
    detector = Detector.load(file, score_threshold=0.0, precision="fp32", device="cpu")
    original = build_from_config(detector.trained.cfg.model).eval()
    original.load_state_dict(torch.load(file)["model"])
    with torch.no_grad():
        expected = original([detector.prepare(make_image())])[0]["instances"]
    assert len(expected) > 10
    assert_same_detections(detector(make_image()), *get_fields(expected))
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in detector.model.modules())
    assert not any("auxiliary" in key or "denoiser" in key for key in detector.model.state_dict())
    bf16_result = Detector.load(file, score_threshold=0.0, precision="bf16", device="cpu")(make_image())
    assert_close(bf16_result.scores[0], expected.scores[0], atol=0.05)


def test_detector_any_input_type_gives_same_detections(detector, tmp_path):
    pixels, exif = make_image(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).save(tmp_path / "a.png")
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "rotated.png", exif=exif)
    opaque = np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])
    inputs = [str(tmp_path / "a.png"), tmp_path / "rotated.png", Image.open(tmp_path / "rotated.png"), opaque]
    expected = detector(pixels)
    assert expected.image_size == (70, 110)
    assert len(expected) == 100
    inputs.append(pixels[:, ::-1][:, ::-1])
    for image, batched in zip(inputs, detector([make_image(300, 40), *inputs])[1:], strict=True):
        assert_close(get_fields(detector(image)), get_fields(expected))
        assert_close(get_fields(batched), get_fields(expected), atol=1e-4)  # batching changes the summation order


def test_detector_empty_list_returns_empty_list(detector):
    assert detector([]) == []


def test_draw_small_image_is_upscaled(detector):
    assert detector.draw(make_image()).size == (640, 407)


def test_detector_score_threshold_truncates_detections(detector, checkpoint):
    unfiltered = detector(make_image())
    threshold = unfiltered.scores[9].item()
    instances = Detector.load(checkpoint, score_threshold=threshold, precision="fp32", device="cpu")(make_image())
    assert_close(get_fields(instances), get_fields(unfiltered[:10]))


def test_detector_invalid_image_raises_user_error(detector):
    assert "not a float32 array of shape (70, 110, 3)" in get_error_message(detector, make_image().astype(np.float32))
    assert "not a uint8 array of shape (3, 70, 110)" in get_error_message(detector, make_image().transpose(2, 0, 1))
    assert "not Tensor" in get_error_message(detector, torch.zeros(3, 9, 9))
    assert "absent.jpg: is missing" in get_error_message(detector, "absent.jpg")


def test_load_invalid_option_raises_user_error(checkpoint):
    assert "from 0 to 1" in get_error_message(Detector.load, checkpoint, score_threshold=50)
    assert "has no student" in get_error_message(Detector.load, checkpoint, student=True)
    assert "was trained with a different model config" in get_error_message(
        Detector.load, checkpoint, config="finetune/ota_fcos_R18"
    )


def test_load_student_option_selects_weights(tmp_path):
    file = write_checkpoint("consistent_teacher", tmp_path / "model.pth")
    for copy in ("teacher", "student"):
        bias = Detector.load(file, student=copy == "student", device="cpu").model.head.class_output.bias
        assert_close(bias.data, torch.load(file)["model"][f"{copy}.head.class_output.bias"])


@pytest.mark.parametrize(
    "node",
    [
        {"_target_": "pathlib.Path.touch", "self": {"_target_": "pathlib.Path"}},
        {"_target_": "detectron2.config.LazyConfig.load", "filename": "theirs.py"},
        {"_target_": "align_det.modeling.meta_arch.rank_detr.torch.load", "f": "theirs.pkl"},
        {"_target_": "${oc.env:NO_SUCH_VARIABLE,theirs.main}"},
        "${oc.create:{_target_: theirs.main}}",
    ],
)
def test_load_untrusted_target_is_not_instantiated(checkpoint, tmp_path, monkeypatch, node):
    (tmp_path / "theirs.py").write_text("open('ran', 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    content = torch.load(checkpoint)
    content["config"]["model"]["assigner"] = node  # inference needs no assigner, so it is not instantiated
    torch.save(content, "theirs.pth")
    assert len(Detector.load("theirs.pth", score_threshold=0.0)(make_image()))
    content["config"]["model"]["postprocessor"] = node
    torch.save(content, "theirs.pth")
    assert "pass --trust, or trust=True" in get_error_message(Detector.load, "theirs.pth")
    assert not (tmp_path / "ran").exists()


def test_load_custom_target_with_trust_succeeds(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "my_postprocessing.py").write_text(
        "from align_det.modeling import PostProcessor\nclass Mine(PostProcessor): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)
    content = torch.load(checkpoint)
    content["config"]["model"]["postprocessor"] = {"_target_": "my_postprocessing.Mine", "max_detections": 3}
    torch.save(content, tmp_path / "mine.pth")
    assert len(Detector.load(tmp_path / "mine.pth", trust=True, score_threshold=0.0)(make_image())) == 3


def test_check_targets_shipped_configs_pass():
    for name in list_shipped_configs():
        cfg = get_config(name)
        primitive = [to_primitive_config(node, resolve=True) for node in (cfg.model, cfg.dataloader.test.augmentations)]
        assert "_target_" in json.dumps(primitive)
        check_targets(primitive, name)


def test_multi_scale_scripted_model_matches_golden():
    values, calls = load_golden("ota/tta"), []

    class Scripted(torch.nn.Module):
        input_format = "RGB"

        def forward(self, batch):
            in_view = values["view"] == len(calls)
            calls.append(batch[0]["image"])
            boxes, scores, classes = (values[name][in_view] for name in ("boxes", "scores", "classes"))
            return [{"instances": Instances((480, 640), pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)}]

    (output,) = MultiScale(Scripted())([{"image": torch.from_numpy(make_image(480, 640)).permute(2, 0, 1)}])
    assert [list(view.shape[1:]) for view in calls] == values["view_sizes"].tolist()
    assert torch.equal(calls[0], calls[1].flip(2))
    boxes, scores, classes = get_fields(output["instances"])
    assert_close(boxes, values["out_boxes"], atol=0.01)
    assert_close(scores, values["out_scores"], atol=1e-4)
    assert torch.equal(classes, values["out_classes"])


@pytest.mark.parametrize("name", ["ota", "rank_detr", "augfpn_faster_rcnn"])
def test_multi_scale_any_box_detector_returns_sorted_clipped_boxes(name, tmp_path):
    file = write_checkpoint(name, tmp_path / "model.pth")
    instances = Detector.load(file, multi_scale=True, score_threshold=0.0, image_size=40)(make_image())
    assert len(instances) == 300
    assert (instances.scores.diff() <= 0).all()
    assert_close(clip_boxes_to_image(instances.pred_boxes.tensor, (70, 110)), instances.pred_boxes.tensor, atol=1e-4)


@pytest.mark.parametrize(("flip", "num_views"), [({}, 26), ({"prob": 0.0}, 13), (None, 13)])
def test_multi_scale_without_training_flips_skips_flips(flip, num_views, checkpoint, tmp_path):
    content, calls = torch.load(checkpoint), []
    flips = [] if flip is None else [{"_target_": "align_det.data.RandomFlip"} | flip]
    content["config"]["dataloader"]["train"]["augmentations"][1:] = flips
    torch.save(content, tmp_path / "model.pth")
    detector = Detector.load(tmp_path / "model.pth", multi_scale=True, image_size=16)
    detector.trained.model.register_forward_hook(lambda *call: calls.append(call))
    detector(make_image())
    assert len(calls) == num_views


def test_score_threshold_default_comes_from_validation(tmp_path):
    file = write_checkpoint("tood", tmp_path / "model.pth")
    assert Detector.load(file).score_threshold == 0.3
    torch.save(torch.load(file) | {"metrics": {"best_f1/threshold": 0.57}}, file)
    assert Detector.load(file).score_threshold == 0.57
    assert Detector.load(file, score_threshold=0).score_threshold == 0


def test_detector_per_class_thresholds_filter_detections(detector, checkpoint, tmp_path):
    unfiltered = detector(make_image())
    threshold, most_common = unfiltered.scores[60].item(), unfiltered.pred_classes[:7].mode().values.item()
    metrics = {"best_f1/threshold": threshold, f"best_f1/threshold-{detector.classes[most_common]}": 1.0}
    torch.save(torch.load(checkpoint) | {"metrics": metrics}, file := tmp_path / "model.pth")
    options = {"precision": "fp32", "device": "cpu"}
    per_class, expected = Detector.load(file, **options), unfiltered[:61][unfiltered.pred_classes[:61] != most_common]
    assert per_class.score_threshold == threshold
    assert per_class.class_thresholds[per_class.classes[most_common]] == 1
    assert_close(get_fields(per_class(make_image())), get_fields(expected))
    assert_close(get_fields(Detector.load(file, max_detections=7, **options)(make_image())), get_fields(expected[:7]))
    per_class.score_threshold = {per_class.classes[most_common]: threshold}
    assert_close(get_fields(per_class(make_image())), get_fields(unfiltered[:61]))
    assert "has no class 'sevn'. Did you mean seven?" in get_error_message(
        Detector.load, file, score_threshold={"sevn": 0.2}
    )
