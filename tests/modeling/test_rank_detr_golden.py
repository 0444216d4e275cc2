import json
from contextlib import contextmanager

import pytest
import torch

from align_det.checkpoint import Checkpoint, load_weights, read_checkpoint
from align_det.checkpoint.key_mapping import find_key_mapping
from align_det.modeling import SwinTransformer
from align_det.modeling.meta_arch.rcnn import as_detection_model
from align_det.modeling.transformer.layers import build_token_layout, compute_sine_embedding
from align_det.modeling.transformer.queries import BoxPositions
from align_det.ops import tracing as traceable
from tests.golden.synthetic_checkpoint import build_synthetic_state
from tests.helpers import (
    GOLDEN,
    assert_close,
    assert_same_detections,
    build_loaded_model,
    build_model,
    build_official_checkpoint,
    load_golden,
    make_instances,
)

KEY_MAPPING = find_key_mapping(["transformer.pos_trans.weight"])
NO_HEAD, NO_LAYER = "model.decoder.rank_adaptive_head=False", "model.decoder.query_rank_layer=False"
VARIANTS = {
    "full": [],
    "no_head": [NO_HEAD],
    "no_rank_layer": [NO_LAYER],
    "no_giou_target": ["model.criterion.class_loss=focal"],
    "h_detr": [NO_HEAD, NO_LAYER, "model.criterion.class_loss=focal"],
    "look_once": ["model.decoder.look_forward_twice=False"],
    "no_mixed": ["model.decoder.mixed_selection=False"],
}


@pytest.fixture(scope="module")
def official():
    return build_official_checkpoint("rank_detr")


@pytest.fixture(scope="module")
def model(official, tmp_path_factory):
    return build_loaded_model("rank_detr_R50_12ep", official, tmp_path_factory.mktemp("weights"))


def build_samples(values):
    images = [values[f"image_{i}"].permute(2, 0, 1) for i in range(2) if f"image_{i}" in values]
    return [
        {
            "image": image,
            "instances": make_instances(values[f"gt_boxes_{i}"], values[f"gt_classes_{i}"], image.shape[1:]),
        }
        for i, image in enumerate(images)
    ]


@contextmanager
def record_sorts(forced=None):
    """Record the keys and the result of every sort, and replace the results with `forced` if it is given."""
    calls, argsort_descending = [], traceable.argsort_descending

    def spy(keys, *count):
        calls.append((keys, argsort_descending(keys, *count)))
        return calls[-1][1] if forced is None else forced[len(calls) - 1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(traceable, "argsort_descending", spy)
        yield calls


def get_official_sorts(values, split):
    orders = [values["proposal_index"]]
    for order in values.get("rank_order", []):
        orders += [order[:, :split], order[:, split:] - split]
    return [order.long() for order in orders]


def compute_both_phase_losses(model, batch, names):
    groups = model.train().predict_query_groups(model.collate(batch))
    results = []
    for iteration in (0, 67_500):
        model.matcher.switch.update_phase(iteration, 90_000)
        losses = model.criterion(groups, model.matcher(groups))
        assert sorted(losses) == names
        results.append(torch.stack([losses[name] for name in names]))
    return groups, *results


def compute_gradient_norms(model, loss, official_names):
    parameters = dict(model.named_parameters())
    names = list(KEY_MAPPING.convert_weights(dict.fromkeys(official_names)))
    existing_names = [name for name in names if name in parameters]
    gradients = torch.autograd.grad(loss, [parameters[name] for name in existing_names], retain_graph=True)
    norms = {name: gradient.double().norm().item() for name, gradient in zip(existing_names, gradients, strict=True)}
    return torch.tensor([norms.get(name, 0.0) for name in names])


def assert_detections(model, batch, values):
    for i, output in enumerate(model.eval()(batch)):
        expected = values[f"det_boxes_{i}"], values[f"det_scores_{i}"], values[f"det_classes_{i}"].long()
        assert_same_detections(output["instances"], *expected, box_tolerance=0.01, score_tolerance=1e-5)


def test_token_layout_matches_golden():
    values = load_golden("rank_detr/geometry")
    sizes = values["image_sizes"].flip(1)
    maps = [torch.empty(2, 256, *shape) for shape in values["level_shapes"].tolist()]
    layout = build_token_layout(maps, sizes, tuple(values["image_sizes"].amax(0).tolist()))
    cells = values["level_shapes"].flip(1)
    assert torch.equal(layout.padding[..., 0], values["padding_mask"])
    assert_close(layout.extents / cells, values["valid_ratios"], atol=1e-5)
    origins, _ = layout.get_sampling_frame(layout.centers, points=1)
    assert_close((origins.view(2, -1, 4, 2) + 0.5) / cells, values["encoder_reference"], atol=1e-5)
    assert_close(layout.compute_anchor_logits(), values["proposal_logits"], atol=1e-5)
    unpadded = ~values["padding_mask"][:, ::16]
    assert_close(layout.position_embedding[:, ::16][unpadded], values["position_every_16"][unpadded], atol=1e-5)

    boxes = values["box_logits"].sigmoid()
    assert_close(compute_sine_embedding(boxes, 128), values["box_sine"], atol=1e-5)
    dino = BoxPositions(256, 1)
    dino.projection = torch.nn.Identity()
    embedding = dino.compute_position(
        None, boxes[None], build_token_layout(maps, sizes[:1], tuple(values["image_sizes"][0].tolist()))
    )
    assert_close(embedding[0], values["box_sine_dino"], atol=1e-5)


def test_rank_detr_parameter_counts_match_official(model):
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    assert sum(parameter.numel() for parameter in model.parameters()) == 52_079_884
    assert trainable == 52_070_476


@pytest.mark.parametrize("name", ["model", "model_padded"])
def test_rank_detr_detections_match_golden(model, name):
    values = load_golden(f"rank_detr/{name}")
    assert_detections(model, build_samples(values), values)


@pytest.mark.parametrize("name", ["model", "model_padded"])
def test_rank_detr_losses_and_gradients_match_golden(model, name):
    """Some of the 1,500 one-to-many keys always tie, so force the official order and check the computed one too."""
    values = load_golden(f"rank_detr/{name}")
    expected_sorts = get_official_sorts(values, 300)
    with record_sorts(expected_sorts) as calls:
        groups, losses, high_order = compute_both_phase_losses(model, build_samples(values), values["loss_names"])
    assert_close(calls[0][0], values["enc_logit0"], atol=1e-4)
    assert_close(groups[0].logits.amax(-1), values["layer_max_logit"], atol=1e-4)
    for position, ((keys, order), expected) in enumerate(zip(calls, expected_sorts, strict=True)):
        assert_close(keys.gather(1, order[:, : expected.shape[1]]), keys.gather(1, expected), atol=1e-4)
        if position == 0 or position % 2:
            assert torch.equal(order[:, :300], expected[:, :300])
    assert_close(losses, values["losses"], rtol=1e-4)
    assert_close(high_order, values["losses_high_order"], rtol=1e-4)

    one2one = torch.tensor(["one2many" not in name for name in values["loss_names"]])
    for loss, key in [(losses[one2one].sum(), "grad_norms_one2one"), (losses.sum(), "grad_norms")]:
        assert_close(compute_gradient_norms(model, loss, values["grad_names"]), values[key], rtol=3e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_rank_detr_ablations_match_golden(official, variant):
    shared, values = load_golden("rank_detr/model_variants"), load_golden("rank_detr/model_variants", variant)
    small = ["model.decoder.num_queries=20", "model.decoder.extra_queries=40", "model.postprocessor.max_detections=20"]
    model = build_model("rank_detr_R50_12ep", *small, *VARIANTS[variant])
    weights = {
        key: x[:60] if len(x) == 1800 else x for key, x in KEY_MAPPING.convert_weights(official["model"]).items()
    }
    assert not model.load_state_dict(weights, strict=False).missing_keys

    with record_sorts() as calls:
        _, losses, high_order = compute_both_phase_losses(model, build_samples(shared), shared["loss_names"])
    for (_, order), expected in zip(calls, get_official_sorts(values, 20), strict=True):
        assert torch.equal(order[:, : expected.shape[1]], expected)
    assert_close(losses, values["losses"], rtol=1e-4)
    assert_close(high_order, values["losses_high_order"], rtol=1e-4)
    assert_close(compute_gradient_norms(model, losses.sum(), shared["grad_names"]), values["grad_norms"], rtol=3e-3)
    assert_detections(model, build_samples(shared), values)


@pytest.fixture(scope="module")
def swin_weights():
    return build_synthetic_state(json.loads((GOLDEN / "rank_detr/checkpoint_swin_tiny.json").read_text()))


def wrap_backbone(swin):
    wrapper = torch.nn.ModuleDict({"backbone": torch.nn.ModuleDict({"bottom_up": swin})})
    wrapper.num_classes, wrapper.input_format = 1, "RGB"
    return as_detection_model(wrapper)


def test_swin_tiny_features_match_golden(swin_weights):
    swin, values = SwinTransformer().eval(), load_golden("rank_detr/swin_tiny")
    load_weights(wrap_backbone(swin), Checkpoint(KEY_MAPPING.convert_weights(swin_weights)), strict=True)
    image = (values["image"] - torch.tensor([123.675, 116.28, 103.53])) / torch.tensor([58.395, 57.12, 57.375])
    for name, features in zip(["p1", "p2", "p3"], swin(image.permute(2, 0, 1)[None]).values(), strict=True):
        assert_close(features[0, ::16], values[name], atol=1e-4)


@pytest.mark.parametrize("source", ["timm", "authors"])
def test_swin_imagenet_weights_match_timm_features(source, tmp_path):
    import timm

    torch.manual_seed(0)
    timm_model = timm.create_model("swin_tiny_patch4_window7_224", embed_dim=12, depths=(2, 2, 2, 1)).eval()
    weights = timm_model.state_dict()
    if source == "authors":  # the authors' code attaches patch merging to the preceding stage
        for stage in (1, 2, 3):
            weights = {k.replace(f"{stage}.downsample", f"{stage - 1}.downsample"): x for k, x in weights.items()}
    torch.save({"model": weights}, tmp_path / "swin.pth")
    swin = SwinTransformer(width=12, depths=(2, 2, 2, 1)).eval()
    load_weights(wrap_backbone(swin), read_checkpoint(tmp_path / "swin.pth"), strict=False)
    image = torch.randn(2, 3, 224, 224)  # the two agree when every feature map is a multiple of the window
    assert_close(swin(image)["res5"].permute(0, 2, 3, 1), timm_model.forward_features(image), atol=1e-4)
