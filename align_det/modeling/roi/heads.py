"""AugFPN's ROI heads, for Detectron2's R-CNN."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import ImageList, Instances
from torch import Tensor

from align_det.modeling.roi.pooling import SoftRoISelection, replace_roi_align
from align_det.modeling.roi.supervision import ConsistentSupervision
from align_det.structures import SampledRoIs


@ROI_HEADS_REGISTRY.register()
class AugFPNROIHeads(StandardROIHeads):
    """`StandardROIHeads` with soft RoI selection for boxes and masks, and consistent supervision on the sampled RoIs.

    Args:
        channels: channels of the pyramid levels.
        soft_selection: replace the box and mask poolers with `SoftRoISelection`.
        auxiliary: the consistent supervision head. None, with `soft_selection=False`, gives the standard heads.
        kwargs: the arguments of Detectron2's `StandardROIHeads`.
    """

    @configurable
    def __init__(
        self,
        *,
        channels: int,
        soft_selection: bool = True,
        auxiliary: ConsistentSupervision | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.auxiliary = auxiliary
        pooler_names = ["box_pooler", "mask_pooler"] if self.mask_on else ["box_pooler"]
        for name in pooler_names:
            if soft_selection:
                setattr(self, name, _build_soft_pooler(kwargs[name], channels))
            else:
                replace_roi_align(kwargs[name])

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        kwargs = super().from_config(cfg, input_shape)
        channels = input_shape[kwargs["box_in_features"][0]].channels
        auxiliary = ConsistentSupervision(num_classes=kwargs["num_classes"], channels=channels, masks=cfg.MODEL.MASK_ON)
        return kwargs | {"channels": channels, "auxiliary": auxiliary}

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        # Detectron2's RoIAlign casts the boxes to the features' dtype.
        pooled_names = {*self.box_in_features, *(self.mask_in_features if self.mask_on else [])}
        features = features | {name: features[name].float() for name in pooled_names}
        rois, losses = super().forward(images, features, proposals, targets)
        if self.training and self.auxiliary is not None:
            losses |= self.auxiliary(features, SampledRoIs.from_instances(rois), rois)
        return rois, losses


def _build_soft_pooler(pooler: ROIPooler, channels: int) -> SoftRoISelection:
    strides = [1 / level.spatial_scale for level in pooler.level_poolers]
    return SoftRoISelection(size=pooler.output_size[0], strides=strides, channels=channels)
