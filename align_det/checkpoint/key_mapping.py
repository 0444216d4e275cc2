"""Map other projects' state-dict keys to align_det's, with ordered tables of rename rules."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from align_det.modeling.roles import strip_copy_prefix

RenameRules = tuple[tuple[str, str | None], ...]  # a regular expression and its replacement; None drops the weight

# align_det's key names, for code that reads a stored state dict without a model.
BOTTOM_UP_PREFIX = "backbone.bottom_up."
TIMM_PREFIX = f"{BOTTOM_UP_PREFIX}timm."
DETAIL_PREFIX = f"{BOTTOM_UP_PREFIX}detail."
NON_LEARNED_SUFFIXES = ("num_batches_tracked", "pixel_mean", "pixel_std", "running_totals")


@dataclass(frozen=True)
class KeyMapping:
    """The conversion of one external checkpoint format."""

    name: str
    marker_key: str  # a key that identifies the format
    input_format: str
    rules: RenameRules
    hints: tuple[tuple[str, str, object], ...] = ()  # (pattern in the stored config, model attribute, implied value)

    def get_required_attributes(self, config_text: str) -> dict[str, object]:
        """Return the model attributes that the weights were trained with, by dotted path."""
        hinted = {attribute: value for pattern, attribute, value in self.hints if re.search(pattern, config_text)}
        return {"input_format": self.input_format, **hinted}

    def convert_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        converted = {}
        for name, tensor in weights.items():
            key = strip_copy_prefix(name)
            copy_prefix = name.removesuffix(key)
            for pattern, replacement in self.rules:
                if replacement is not None:
                    key = re.sub(pattern, replacement, key)
                elif re.search(pattern, key):
                    break
            else:
                converted[copy_prefix + key] = tensor
        return converted


_CAFFE2_RESNET: RenameRules = (
    (r"^(fc1000|pred)_|_momentum$", None),
    (r"^(conv1|res\d_\d+_branch\w\w?)_b$", None),  # convolution biases that these networks never used
    (r"_bn_s$", ".norm.weight"),
    (r"_bn_b$", ".norm.bias"),
    (r"_bn_(rm|running_mean)$", ".norm.running_mean"),
    (r"_bn_(riv|running_var)$", ".norm.running_var"),
    (r"_w$", ".weight"),
    (r"^(res_)?conv1\.", "stem.conv1."),
    (r"^res(\d)_(\d+)_branch1\.", r"res\1.\2.shortcut."),
    *((rf"^res(\d)_(\d+)_branch2{letter}\.", rf"res\1.\2.conv{index}.") for index, letter in enumerate("abc", 1)),
    (r"^", BOTTOM_UP_PREFIX),
)

_TORCHVISION_RESNET: RenameRules = (
    (r"^fc\.", None),
    (r"(^|\.)bn(\d)\.", r"\1conv\2.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
    (r"^conv1\.", f"{BOTTOM_UP_PREFIX}stem.conv1."),
    *((rf"^layer{stage}\.", f"{BOTTOM_UP_PREFIX}res{stage + 1}.") for stage in range(1, 5)),
)

_SCALES: RenameRules = ((r"^(head\.scales\.\d)\.scale$", r"\1"),)

_SUBNET_NAMES: RenameRules = (
    (r"^head\.cls_subnet\.", "head.class_tower."),
    (r"^head\.bbox_subnet\.", "head.box_tower."),
    (r"^head\.cls_score\.", "head.class_output."),
    (r"^head\.bbox_pred\.", "head.box_output."),
)

_OTA: RenameRules = (
    *((rf"_subnet\.{3 * block + 1}\.", f"_subnet.{3 * block}.norm.") for block in range(4)),
    *((rf"_subnet\.{3 * block}\.", f"_subnet.{block}.") for block in range(4)),
    *_SUBNET_NAMES,
    (r"^head\.ious_pred\.", "head.quality_output."),
    (r"\.conv2_offset\.", ".conv2.offset."),
    *_SCALES,
)

_DETECTRON2_RETINANET: RenameRules = (
    (r"^anchor_generator\.", None),
    *((rf"_subnet\.{2 * block}\.", f"_subnet.{block}.") for block in range(4)),
    *_SUBNET_NAMES,
)

_MMDETECTION: RenameRules = (
    (r"^backbone\.", ""),
    *_TORCHVISION_RESNET,
    *((rf"^neck\.lateral_convs\.{index}\.", f"backbone.fpn_lateral{index + 3}.") for index in range(3)),
    *((rf"^neck\.fpn_convs\.{index}\.", f"backbone.fpn_output{index + 3}.") for index in range(3)),
    *((rf"^neck\.fpn_convs\.{index}\.", f"backbone.top_block.p{index + 3}.") for index in (3, 4)),
    (r"^bbox_head\.", "head."),
    (r"\.conv\.", "."),
    (r"\.gn\.", ".norm."),
    (r"\.conv_offset\.", ".offset."),
    (r"^head\.cls_convs\.", "head.class_tower."),
    (r"^head\.reg_convs\.", "head.box_tower."),
    (r"^head\.(conv|atss|tood)_cls\.", "head.class_output."),
    (r"^head\.(conv|atss|tood)_reg\.", "head.box_output."),
    (r"^head\.(conv|atss)_centerness\.", "head.quality_output."),
    *_SCALES,
)

# In each alternation, MMDetection's name precedes the authors'.
_TOOD: RenameRules = (
    *_MMDETECTION,
    (r"^head\.inter_convs\.", "head.stack."),
    (r"^head\.cls_decomp\.", "head.class_task."),
    (r"^head\.reg_decomp\.", "head.box_task."),
    (r"\.(layer_attention\.0|la_conv1)\.", ".attention.0."),
    (r"\.(layer_attention\.2|la_conv2)\.", ".attention.2."),
    (r"\.reduction_conv\.norm\.", ".norm."),
    (r"\.reduction_conv\.", ".reduction."),
    (r"^head\.cls_prob_(module\.0|conv1)\.", "head.score_map_reduction."),
    (r"^head\.cls_prob_(module\.2|conv2)\.", "head.score_map_output."),
    (r"^head\.reg_offset_(module\.0|conv1)\.", "head.offset_map_reduction."),
    (r"^head\.reg_offset_(module\.2|conv2)\.", "head.offset_map_output."),
)
_TOOD_HINTS = (
    (r"anchor_type=.anchor_based", "head.anchor_based", True),
    (r"anchor_type=.anchor_free", "head.anchor_based", False),
)

_SWIN: RenameRules = (
    (r"relative_position_index$|attn_mask$|^norm\.|^head\.", None),
    (r"\blayers\.(\d)\.downsample\.", r"merges.\1."),
    (r"\blayers\.(\d)\.blocks\.", r"stages.\1."),
    (r"\.relative_position_bias_table$", ".position_bias"),
    (r"(stages\.\d\.\d+)\.(attn|mlp)\.", r"\1."),
    *((rf"^backbone\.norm{stage + 1}\.", f"backbone.norms.{stage}.") for stage in range(3)),
)
_AS_BACKBONE: RenameRules = ((r"^", BOTTOM_UP_PREFIX),)
_TIMM_MERGES: RenameRules = tuple((rf"^layers\.{n + 1}\.downsample\.", f"layers.{n}.downsample.") for n in range(3))

_RANK_DETR: RenameRules = (
    (r"^transformer\.decoder\.(class|bbox)_embed\.", None),  # aliases of the heads
    *_SWIN,
    (r"^backbone\.", BOTTOM_UP_PREFIX),
    (r"^neck\.extra_convs\.0\.", "neck.convs.3."),
    (r"^neck\.(convs\.\d)\.(conv\.)?", r"backbone.\1."),
    (r"^transformer\.", ""),
    (r"^level_embeds$", "encoder.level_codes"),
    (r"^enc_output\.", "proposer.projection."),
    (r"^enc_output_norm\.", "proposer.norm."),
    (r"^pos_trans\.", "decoder.queries.projection."),
    (r"^pos_trans_norm\.", "decoder.queries.norm."),
    (r"^query_embedding\.weight", "decoder.queries.content"),
    (r"^class_embed\.(\d)\.", r"decoder.heads.\1.class_output."),
    (r"^bbox_embed\.(\d)\.layers\.", r"decoder.heads.\1.box_layers."),
    (r"^decoder\.heads\.6\.", "proposer.head."),
    (r"^rank_adaptive_classhead_emb\.(\d)\.weight", r"decoder.rank_biases.\1"),
    (r"rank_aware_content_query\.(\d)\.weight", r"rank_layers.\1.codes"),
    (r"pre_racq_trans\.(\d)", r"rank_layers.\1.code_projection"),
    (r"post_racq_trans\.(\d)", r"rank_layers.\1.fusion"),
    (r"\.attentions\.0\.attn\.in_proj_", ".self_attention.projection."),
    (r"\.attentions\.0\.attn\.out_proj\.", ".self_attention.output."),
    (r"\.attentions\.\d\.", ".attention."),
    (r"\.attention_weights\.", ".sampling_weights."),
    (r"\.(value|output)_proj\.", r".\1."),
    (r"\.ffns\.0\.layers\.0\.0\.", ".feed_forward.expand."),
    (r"\.ffns\.0\.layers\.1\.", ".feed_forward.reduce."),
    *(
        (rf"^({stack}\.layers\.\d)\.norms\.{position}\.", rf"\1.{block}.norm.")
        for stack, blocks in [("encoder", []), ("decoder", ["self_attention"])]
        for position, block in enumerate([*blocks, "attention", "feed_forward"])
    ),
)

_CONSISTENT_TEACHER: RenameRules = (
    *_MMDETECTION,
    (r"^scores$", "pseudo_filter.queues"),
    (r"^head\.pyramid_mapping_module\.0\.", "head.summary."),
    (r"^head\.pyramid_offset\.", "head.level_offset."),
    (r"^head\.reg_offset_module\.", "head.spatial_offset."),
)

KEY_MAPPINGS = (
    KeyMapping("Rank-DETR's or H-DETR's official code", "transformer.pos_trans.weight", "RGB", _RANK_DETR),
    KeyMapping("OTA's official code", "head.ious_pred.weight", "BGR", _OTA),
    KeyMapping("MMDetection's TOOD", "bbox_head.cls_decomp.layer_attention.0.weight", "RGB", _TOOD, _TOOD_HINTS),
    KeyMapping("the TOOD authors' code", "bbox_head.cls_decomp.la_conv1.weight", "RGB", _TOOD, _TOOD_HINTS),
    KeyMapping("MMDetection's ATSS", "bbox_head.atss_centerness.weight", "RGB", _MMDETECTION),
    KeyMapping("Consistent-Teacher's official code", "bbox_head.pyramid_offset.weight", "RGB", _CONSISTENT_TEACHER),
    KeyMapping("Consistent-Teacher's Mean-Teacher", "bbox_head.atss_cls.weight", "RGB", _MMDETECTION),
    KeyMapping("MMDetection's FCOS", "bbox_head.conv_centerness.weight", "BGR", _MMDETECTION),
    KeyMapping("Detectron2's RetinaNet", "head.cls_subnet.2.weight", "BGR", _DETECTRON2_RETINANET),
    KeyMapping("Detectron2's R-CNN", "proposal_generator.rpn_head.conv.weight", "BGR", ((r"\.cell_anchors\.", None),)),
    KeyMapping("Caffe2's ImageNet ResNet", "res2_0_branch2a_w", "BGR", _CAFFE2_RESNET),
    KeyMapping("torchvision's or timm's ImageNet ResNet", "layer1.0.bn1.weight", "RGB", _TORCHVISION_RESNET),
    KeyMapping("torchvision's ResNet for Detectron2", "stem.conv1.weight", "RGB", ((r"\bfc\.", None), *_AS_BACKBONE)),
    KeyMapping("the authors' ImageNet Swin", "layers.0.downsample.norm.bias", "RGB", _SWIN + _AS_BACKBONE),
    KeyMapping("timm's ImageNet Swin", "layers.3.downsample.norm.bias", "RGB", _TIMM_MERGES + _SWIN + _AS_BACKBONE),
)


def find_key_mapping(keys: Collection[str]) -> KeyMapping | None:
    keys = {strip_copy_prefix(key) for key in keys}
    return next((mapping for mapping in KEY_MAPPINGS if mapping.marker_key in keys), None)
