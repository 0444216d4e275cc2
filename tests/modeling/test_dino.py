"""Rank-DETR's DINO form was never released. Without the ranking, it must equal MMDetection's DINO."""

import torch

from align_det.checkpoint.key_mapping import KeyMapping, find_key_mapping
from tests.golden.mmdetection.cases import build_weights
from tests.helpers import assert_close, assert_same_detections, build_model, load_golden
from tests.modeling.test_baselines import make_samples_for

TO_DETREX_RULES = (
    (r"^neck\.(lateral|fpn)_convs", None),
    (r"^neck\.(.*)\.gn\.", r"neck.\1.norm."),
    (r"^level_embed$", "level_embeds"),
    (r"^memory_trans_fc", "enc_output"),
    (r"^memory_trans_norm", "enc_output_norm"),
    (r"\.self_attn\.", ".attentions.0."),
    (r"\.cross_attn\.", ".attentions.1."),
    (r"\.ffn\.", ".ffns.0."),
    (r"_branches\.3\.", "_branches.6."),
    (r"^bbox_head\.cls_branches", "class_embed"),
    *((rf"^bbox_head\.reg_branches\.(\d)\.{2 * n}\.", rf"bbox_embed.\1.layers.{n}.") for n in range(3)),
    *((rf"^decoder\.ref_point_head\.layers\.{n}", f"decoder.queries.projection.{2 * n}") for n in range(2)),
    (r"^dn_query_generator\.label_embedding", "denoiser.class_codes"),
)


def convert_keys(tensors):
    """Convert the ResNet's keys with the MMDetection mapping, and the transformer's with the Rank-DETR mapping."""
    resnet = {key: x for key, x in tensors.items() if key.startswith("backbone.")}
    rest = KeyMapping("", "", "RGB", TO_DETREX_RULES).convert_weights(
        {key: x for key, x in tensors.items() if key not in resnet}
    )
    mappings = [find_key_mapping([key]) for key in ("bbox_head.atss_centerness.weight", "transformer.pos_trans.weight")]
    return mappings[0].convert_weights(resnet) | mappings[1].convert_weights(rest)


def test_dino_without_ranking_matches_mmdetection(cpu_and_accelerator):
    small = "decoder.num_queries=30", "encoder.num_layers=2", "decoder.num_layers=3", "postprocessor.max_detections=30"
    fixed = "denoiser.label_noise=0", "denoiser.box_noise=0", "backbone.bottom_up.freeze_at=2"
    model, values = (
        build_model("dino_R50_12ep", *(f"model.{x}" for x in small + fixed)),
        load_golden("mmdetection/dino"),
    )
    result = model.load_state_dict(convert_keys(build_weights("dino")), strict=False)
    assert set(result.missing_keys) == {f"backbone.convs.{n}.bias" for n in range(4)}  # MMDetection's have none

    batch = make_samples_for(model)
    for i, sample in enumerate(batch[:2]):
        detections = model.eval()([sample])[0]["instances"]
        assert_same_detections(detections, *(values[f"det_{name}_{i}"] for name in ("boxes", "scores", "classes")))

    losses = model.train()(batch)
    for suffix, prefix in {"": "", "_0": "d0.", "_1": "d1.", "_enc": "enc_", "_dn": "dn_", "_1_dn": "d1.dn_"}.items():
        actual_losses = [losses[f"loss_{name}{suffix}"] for name in ("class", "bbox", "giou")]
        assert_close(actual_losses, [values[f"{prefix}loss_{name}"] for name in ("cls", "bbox", "iou")], rtol=1e-4)
    sum(losses.values()).backward()
    expected = convert_keys(dict(zip(values["grad_names"], values["grad_norms"], strict=True)))
    actual = [model.get_parameter(name).grad.norm() for name in expected]
    assert_close(torch.stack(actual), torch.stack(list(expected.values())), rtol=3e-3, atol=1e-6)
