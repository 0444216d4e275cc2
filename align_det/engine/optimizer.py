"""Optimizer parameter groups, with their learning rates and weight decay."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from detectron2.layers import FrozenBatchNorm2d
from torch import nn

from align_det.compat.lazyconfig_script import attach_to_detectron2_script
from align_det.modeling import ViTBackbone
from align_det.modeling.roles import OffsetPredictor, PretrainedWrapper, find_bottom_up_networks
from align_det.ops.conv import BatchNorm

_NORMS = nn.GroupNorm | nn.LayerNorm | BatchNorm | FrozenBatchNorm2d
_NO_LAYER = -1  # outside a vision transformer


class _GroupKey(NamedTuple):
    """The sort key of the groups. A checkpoint's optimizer state depends on their order."""

    is_pretrained: bool
    is_offset_layer: bool
    is_norm: bool
    is_bias: bool
    layers_above: int


def build_parameter_groups(
    *,
    model: nn.Module,
    base_lr: float,
    decay_norms: bool = True,
    decay_biases: bool = True,
    backbone_lr_factor: float = 1.0,
    transformer_lr_factor: float = 0.05,
    layer_decay: float = 0.8,
    bias_lr_factor: float = 1.0,
    offsets_lr_factor: float = 1.0,
    run: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Build one group per `_GroupKey` in `model`, since a fused optimizer makes one kernel call per group.

    The grouping does not depend on the factors, so a run can resume with other ones. The first group has `base_lr`.

    Args:
        model: only its trainable parameters are included.
        base_lr: the learning rate that the factors multiply.
        decay_norms: whether weight decay applies to norm layers and to a vision transformer's position embeddings.
        decay_biases: whether weight decay applies to biases.
        backbone_lr_factor: for a pretrained hierarchical backbone.
        transformer_lr_factor: for the last layer of a ViTBackbone's transformer.
        layer_decay: the ratio of each transformer layer's learning rate to that of the layer above it.
        bias_lr_factor: for biases, except those of norm layers.
        offsets_lr_factor: for deformable attention's sampling offsets.
        run: the settings for `attach_to_detectron2_script`. It is None unless Detectron2's own script trains.
    """
    transformers = [module for module in model.modules() if isinstance(module, ViTBackbone)]
    layers_above = {weight: count for x in transformers for weight, count in x.get_layer_depths().items()}
    embeddings = {weight for x in transformers for weight in x.get_embedding_parameters()}
    if transformers:  # the layers that a ViTBackbone adds are randomly initialized, as the neck is
        networks = [x.get_pretrained_network() for x in model.modules() if isinstance(x, PretrainedWrapper)]
    else:
        networks = find_bottom_up_networks(model)
    pretrained_modules = {module for network in networks for module in network.modules()}
    offset_layers = {module.get_offset_layer() for module in model.modules() if isinstance(module, OffsetPredictor)}
    groups = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad:
                key = _GroupKey(
                    is_pretrained=module in pretrained_modules,
                    is_offset_layer=module in offset_layers,
                    is_norm=isinstance(module, _NORMS) or parameter in embeddings,
                    is_bias=name == "bias",
                    layers_above=layers_above.get(parameter, _NO_LAYER),
                )
                groups[key].append(parameter)

    def get_group_options(key: _GroupKey) -> dict[str, float]:
        factor = backbone_lr_factor if key.is_pretrained else offsets_lr_factor if key.is_offset_layer else 1
        if key.layers_above != _NO_LAYER:
            factor = transformer_lr_factor * layer_decay**key.layers_above
        factor *= bias_lr_factor if key.is_bias and not key.is_norm else 1
        has_decay = (decay_norms or not key.is_norm) and (decay_biases or not key.is_bias)
        return {"lr": base_lr * factor} | ({} if has_decay else {"weight_decay": 0.0})

    param_groups = [{"params": groups[key], **get_group_options(key)} for key in sorted(groups)]
    if run is not None:
        attach_to_detectron2_script(model, param_groups, run)
    return param_groups
