import pytest
import torch
from detectron2 import modeling
from detectron2.config import get_cfg

from align_det.modeling import Denoiser
from align_det.ops.boxes import cxcywh_to_xyxy, get_box_sizes
from align_det.structures import Targets
from tests.helpers import (
    assert_close,
    build_model,
    get_error_message,
    make_instances,
    make_random_batch,
    make_random_boxes,
)
from tests.modeling.test_dense_detector import BOX, HARD_BATCHES

SMALL_OVERRIDES = [
    *(f"model.backbone.bottom_up.{setting}" for setting in ("depth=10", "width=32", "norm=GN", "freeze_at=0")),
    *(f"model.{stack}.{x}" for stack in ("encoder", "decoder") for x in ("num_layers=2", "hidden_size=32", "heads=2")),
    *("model.backbone.out_channels=32", "model.backbone.norm_groups=4"),
    *("model.decoder.num_queries=20", "model.num_classes=3"),
]
CONFIG_OVERRIDES = {"rank_detr_R50_12ep": ["model.decoder.extra_queries=30"], "rank_dino_R50_12ep": []}


def build_small_model(config, *overrides):
    model = build_model(config, *SMALL_OVERRIDES, *CONFIG_OVERRIDES[config], *overrides)
    model.matcher.switch.update_phase(0, max_iter=10)
    for parameter in model.parameters():  # zero-initialized layers would hide errors in earlier layers
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", HARD_BATCHES)
@pytest.mark.parametrize("config", CONFIG_OVERRIDES)
def test_rank_detr_edge_cases_give_finite_losses_and_gradients(config, name, dtype):
    model = build_small_model(config)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        losses = model(make_random_batch(HARD_BATCHES[name]))
    assert all(loss.dtype == torch.float32 and 0 <= loss < torch.inf for loss in losses.values())
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("size", [(1, 1), (9, 40), (33, 17)])
@pytest.mark.parametrize("config", CONFIG_OVERRIDES)
def test_rank_detr_fewer_tokens_than_queries_trains_and_predicts(config, size):
    model, batch = build_small_model(config), make_random_batch([[[0, 0, 1, 1]]] * 2, size)
    assert sum(model(batch).values()).isfinite()
    assert len(model.eval().predict(batch)[0]) == 20 * 3


@pytest.mark.parametrize("config", CONFIG_OVERRIDES)
def test_rank_detr_training_queries_do_not_affect_one2one_queries(config):
    model, batch = (
        build_small_model(config),
        make_random_batch([[BOX, BOX]]) + make_random_batch([[BOX]], size=(70, 60)),
    )
    training_group = model.predict_query_groups(model.collate(batch))[0]
    for image, detections in enumerate(model.eval().predict(batch)):
        expected = model.postprocessor(
            training_group.logits[-1, image], training_group.boxes[-1, image], detections.image_size
        )
        assert_close(detections.scores, expected.scores, atol=1e-6)


def test_rank_detr_activation_checkpointing_preserves_gradients():
    batch, gradients = make_random_batch([[BOX]]), []
    for enabled in (False, True):
        model = build_small_model(
            "rank_detr_R50_12ep", *(f"model.{x}.activation_checkpointing={enabled}" for x in ("encoder", "decoder"))
        )
        gradients.append(torch.autograd.grad(sum(model(batch).values()), list(model.parameters())))
    assert_close(*gradients, atol=1e-6)


def test_rank_dino_returns_losses_per_layer_and_group():
    names = build_small_model("rank_dino_R50_12ep")(make_random_batch([[BOX]]))
    suffixes = ["", "_0", "_enc", "_dn", "_0_dn"]
    assert set(names) == {f"loss_{name}{suffix}" for name in ("class", "bbox", "giou") for suffix in suffixes}


def test_denoiser_builds_noised_groups():
    torch.manual_seed(0)
    boxes = make_random_boxes(7, (100, 100), sides=(10, 30)) + 450  # far enough from the border for none to be clamped
    labels = [make_instances(boxes[:count], [1] * count, (1000, 1000)) for count in (7, 2)]
    targets, denoiser = Targets.from_instances(labels), Denoiser(num_classes=50, channels=8, positives=1000)
    noised = denoiser(targets)
    groups = 1000 // 7
    content, corners = (x.view(2, groups, 2, 7, -1) for x in (noised.content, cxcywh_to_xyxy(noised.boxes) * 1000))

    shifts = (corners[0] - boxes).abs() / (get_box_sizes(boxes).tile(2) / 2)
    assert 0 <= shifts[:, 0].min() < 0.01 < 0.99 < shifts[:, 0].max() < 1.001
    assert 0.999 < shifts[:, 1].min() < 1.01 < 1.99 < shifts[:, 1].max() < 2.001
    assert (content[0] != denoiser.class_codes.weight[1]).any(-1).float().mean() == pytest.approx(0.245, abs=0.03)
    assert not content[1, :, :, 2:].any()
    assert noised.matches.query_indices[1, 1].tolist() == [14, 15, -1, -1, -1, -1, -1]
    assert noised.get_attention_mask(5)[15].nonzero().flatten().tolist() == [*range(5), *range(5 + 14, 5 + 28)]


def test_rank_detr_nan_predictions_give_nan_loss():
    model = build_small_model("rank_detr_R50_12ep")
    model.encoder.level_codes.data.fill_(torch.nan)
    total = sum(model(make_random_batch([[BOX], []])).values())
    total.backward()
    assert total.isnan()


def test_rank_detr_denoiser_with_h_detr_raises_user_error():
    assert "model.denoiser requires" in get_error_message(
        build_small_model, "rank_dino_R50_12ep", "model.decoder.form=h_detr"
    )


def test_rank_detr_level_count_mismatch_raises_user_error():
    assert "model.encoder.levels" in get_error_message(
        build_small_model, "rank_dino_R50_12ep", "model.backbone.in_features=[res5]"
    )


def test_rank_detr_registered_name_builds_published_model():
    cfg = get_cfg()
    cfg.MODEL.META_ARCHITECTURE, cfg.MODEL.DEVICE = "RankDETR", "cpu"
    cfg.MODEL.RESNETS.OUT_FEATURES = ["res3", "res4", "res5"]
    shapes = [
        {name: weights.shape for name, weights in model.state_dict().items()}
        for model in (modeling.build_model(cfg), build_model("rank_detr_R50_12ep"))
    ]
    assert shapes[0] == shapes[1]
