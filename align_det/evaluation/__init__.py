"""Detectron2 DatasetEvaluators."""

from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators

from align_det.data import Split
from align_det.evaluation.alignment import AlignmentEvaluator
from align_det.evaluation.coco_evaluation import APEvaluator, ResultsFile
from align_det.evaluation.error_analysis import DetectionVisualizer, ErrorAnalysis
from align_det.evaluation.voc_crowdhuman import CrowdHumanEvaluator, VOCEvaluator
from align_det.modeling.test_time_augmentation import MultiScale

__all__ = [
    "APEvaluator",
    "AlignmentEvaluator",
    "CrowdHumanEvaluator",
    "DetectionVisualizer",
    "ErrorAnalysis",
    "MultiScale",
    "ResultsFile",
    "VOCEvaluator",
    "build_evaluators",
]


def build_evaluators(*, dataset: Split, max_detections: int | None = None) -> DatasetEvaluators:
    """Build the evaluators for COCO AP, the dataset format's own metric, and alignment. See `APEvaluator`."""
    evaluators: list[DatasetEvaluator] = [APEvaluator(dataset=dataset, max_detections=max_detections)]
    if dataset.format == "voc":
        evaluators.append(VOCEvaluator(dataset=dataset))
    elif dataset.format == "crowdhuman":
        evaluators.append(CrowdHumanEvaluator(dataset=dataset))
    return DatasetEvaluators([*evaluators, AlignmentEvaluator(dataset=dataset)])
