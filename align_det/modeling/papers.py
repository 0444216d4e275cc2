"""The registered dense detector of each paper, and the single definition of its components.

The components are LazyCalls, which both the published LazyConfigs and a yacs config's `build_model` instantiate.
"""

from dataclasses import replace
from typing import Any

from detectron2.config import CfgNode, configurable, instantiate
from detectron2.config import LazyCall as L
from detectron2.modeling import META_ARCH_REGISTRY, build_backbone
from omegaconf import DictConfig

from align_det.assignment import (
    AdaptiveAssigner,
    ATSSAssigner,
    MaxIoUAssigner,
    OTAAssigner,
    PhasedAssigner,
    TaskAlignedAssigner,
)
from align_det.errors import check_choice
from align_det.losses import DenseCriterion, Normalizer
from align_det.modeling.heads import (
    DENSE_HEAD_REGISTRY,
    Anchors,
    DeltaCoder,
    DistanceCoder,
    FAM3DHead,
    TaskAlignedHead,
    TowerHead,
)
from align_det.modeling.meta_arch.base import get_yacs_detector_args, get_yacs_postprocessor_args
from align_det.modeling.meta_arch.dense_detector import DenseDetector
from align_det.modeling.postprocess import PostProcessor
from align_det.modeling.roi import ConsistentSupervision, ProposalSampler

# The arguments that a head interpolates from the enclosing model config.
_HEAD_ARGS = {"num_classes": "${..num_classes}", "channels": "${..backbone.out_channels}"}


def add_dense_head_config(cfg: CfgNode) -> None:
    """Add MODEL.DENSE_HEAD.NAME to a yacs config: a name in DENSE_HEAD_REGISTRY, or "" for the paper's head."""
    cfg.MODEL.DENSE_HEAD = CfgNode({"NAME": ""})


class PaperDetector(DenseDetector):
    """A DenseDetector that takes either explicit arguments, or a yacs config from Detectron2's `build_model`."""

    @configurable
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    @staticmethod
    def get_paper_components() -> dict[str, DictConfig]:
        """Return new LazyCalls of the paper's head, assigner, criterion and post-processor."""
        raise NotImplementedError

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        kwargs, backbone = get_yacs_detector_args(cfg), build_backbone(cfg)
        levels = list(backbone.output_shape().values())
        components = cls.get_paper_components()
        components["head"] = _select_head(cfg, components["head"])
        components["head"].anchors.strides = [level.stride for level in levels]

        shape: dict[Any, Any] = {"num_classes": kwargs["num_classes"], "backbone": {"out_channels": levels[0].channels}}
        model = DictConfig(shape | components, flags={"allow_objects": True})
        built = {name: instantiate(model[name]) for name in components}
        built["postprocessor"] = replace(
            built["postprocessor"],
            pairs_per_level=cfg.MODEL.RETINANET.TOPK_CANDIDATES_TEST,
            nms_threshold=cfg.MODEL.RETINANET.NMS_THRESH_TEST,
            **get_yacs_postprocessor_args(cfg),
        )
        return kwargs | {"backbone": backbone} | built


def _select_head(cfg: CfgNode, paper_head: DictConfig) -> DictConfig:
    """Return the head that `cfg` names. A different head keeps the paper's anchors, and otherwise its own defaults."""
    name = cfg.MODEL.DENSE_HEAD.NAME if "DENSE_HEAD" in cfg.MODEL else ""
    if not name or dict(DENSE_HEAD_REGISTRY).get(name) is paper_head._target_:
        return paper_head
    check_choice("MODEL.DENSE_HEAD.NAME", name, [known for known, _ in DENSE_HEAD_REGISTRY])
    return L(DENSE_HEAD_REGISTRY.get(name))(**_HEAD_ARGS, anchors=paper_head.anchors)


@META_ARCH_REGISTRY.register()
class OTAFCOS(PaperDetector):
    """FCOS with an IoU branch, trained by optimal transport assignment (Ge et al., 2021)."""

    @staticmethod
    def get_paper_components() -> dict[str, DictConfig]:
        return {
            "head": L(TowerHead)(**_HEAD_ARGS, anchors=L(Anchors)(), box_coder=L(DistanceCoder)(), quality_branch=True),
            "assigner": L(OTAAssigner)(radius=2.5),
            "criterion": L(DenseCriterion)(box_weight=2.0, quality_weight=0.5),
            "postprocessor": L(PostProcessor)(nms_threshold=0.6, cap_pairs_at_locations=True),
        }


@META_ARCH_REGISTRY.register()
class TOOD(PaperDetector):
    """The T-Head, trained by ATSS and then by task-alignment learning (Feng et al., 2021)."""

    @staticmethod
    def get_paper_components() -> dict[str, DictConfig]:
        return {
            "head": L(TaskAlignedHead)(**_HEAD_ARGS, anchors=L(Anchors)(), anchor_based=False),
            "assigner": L(PhasedAssigner)(
                first=L(ATSSAssigner)(topk=9),
                second=L(TaskAlignedAssigner)(topk=13, alpha=1.0, beta=6.0),
                switch_at=4 / 12,  # epochs
            ),
            "criterion": L(DenseCriterion)(box_weight=2.0),
            "postprocessor": L(PostProcessor)(nms_threshold=0.6, drop_empty_boxes=True),
        }


@META_ARCH_REGISTRY.register()
class AugFPNRetinaNet(PaperDetector):
    """AugFPN's RetinaNet, with consistent supervision (Guo et al., 2020). It requires a FeaturePyramid."""

    @staticmethod
    def get_paper_components() -> dict[str, DictConfig]:
        sizes = [4 * 2 ** (third / 3) for third in range(3)]
        normalizer = L(Normalizer)(at_least_one_per_image=True, across_ranks=False, shared="classes")
        return {
            "head": L(TowerHead)(
                **_HEAD_ARGS,
                anchors=L(Anchors)(sizes=sizes, aspect_ratios=[0.5, 1.0, 2.0], offset=0.5),
                box_coder=L(DeltaCoder)(centre_weight=1.0, size_weight=1.0),
                norm_groups=None,
                quality_branch=False,
                learn_scales=False,
            ),
            "assigner": L(MaxIoUAssigner)(
                positive_iou=0.5, negative_iou=0.4, best_anchors_follow_box=True, ignore_batch_padding=True
            ),
            "criterion": L(DenseCriterion)(box_loss="l1", box_weight=1.0, normalizer=normalizer, smooth_l1_beta=0.11),
            "postprocessor": L(PostProcessor)(nms_threshold=0.5, choose_locations=True, clip_for_nms=True),
            "auxiliary": L(ConsistentSupervision)(**_HEAD_ARGS),
            "proposal_sampler": L(ProposalSampler)(),
        }


@META_ARCH_REGISTRY.register()
class FAM3D(PaperDetector):
    """Consistent-Teacher's base detector: the FAM-3D head with adaptive assignment (Wang et al., 2023)."""

    @staticmethod
    def get_paper_components() -> dict[str, DictConfig]:
        return {
            "head": L(FAM3DHead)(**_HEAD_ARGS, anchors=L(Anchors)()),
            "assigner": L(AdaptiveAssigner)(iou_cost_weight=2.0),
            "criterion": L(DenseCriterion)(box_weight=2.0, normalizer=L(Normalizer)(shared="boxes")),
            "postprocessor": L(PostProcessor)(nms_threshold=0.6),
        }
