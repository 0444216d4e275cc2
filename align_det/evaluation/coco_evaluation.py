"""COCO AP and AR for a split in any format, COCO results files, and the category IDs that they use."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.evaluation import DatasetEvaluator
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Instances
from detectron2.utils import comm
from faster_coco_eval import COCO, COCOeval_faster
from pycocotools import mask as rle

from align_det.data.datasets.split import Record, Split
from align_det.errors import UserError
from align_det.evaluation.evaluator import PerImageEvaluator, compute_max_detections
from align_det.utils.file_io import write_text
from align_det.utils.memory import disable_gc

Entry = dict[str, Any]  # an annotation or a result in pycocotools' format
_AP_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl")
_RECALL_LIMITS = (1, 10, 100)  # detections per class and image


class APEvaluator(PerImageEvaluator):
    """Compute pycocotools' box metrics, and mask metrics if the split has masks, with faster-coco-eval.

    Results are percentages under Detectron2's names, and omit area ranges and classes without ground truth.
    Nothing is converted or cached on disk.

    Args:
        dataset: the ground truth.
        max_detections: COCO's maxDets, per class and image. Defaults to `compute_max_detections`, and is reported.
    """

    def __init__(self, *, dataset: Split, max_detections: int | None = None) -> None:
        if not dataset.num_boxes:
            raise UserError(f"{dataset.origin}: has no labeled objects to evaluate against.")
        super().__init__(dataset=dataset)
        self.max_detections = max_detections or compute_max_detections(dataset)

    def evaluate_image(self, output: dict[str, Any], record: Record) -> dict[str, list[Entry]]:
        index, pred = self.image_indices[record["image_id"]], output["instances"].to("cpu")
        rows = zip(pred.pred_classes.tolist(), pred.pred_boxes.tensor.tolist(), pred.scores.tolist(), strict=True)
        entries = {
            "bbox": [_make_entry(index, class_id, box, score=score) for class_id, box, score in rows],
            "segm": [],
        }
        if self.dataset.has_masks and pred.has("pred_masks"):
            for entry, bitmask in zip(entries["bbox"], pred.pred_masks.numpy(), strict=True):
                mask = rle.encode(np.asfortranarray(bitmask, dtype=np.uint8))
                entries["segm"].append(entry | {"segmentation": mask, "area": float(rle.area(mask))})
        return entries

    def summarize(self, image_results: dict[int, dict[str, list[Entry]]]) -> dict[str, dict[str, float]]:
        return {
            task: self._evaluate_task(task, [entry for result in image_results.values() for entry in result[task]])
            for task in (["bbox", "segm"] if self.dataset.has_masks else ["bbox"])
        }

    def _evaluate_task(self, task: str, results: list[Entry]) -> dict[str, float]:
        with disable_gc():
            coco_eval = COCOeval_faster(self._build_coco(self._build_gt_entries()), self._build_coco(results), task)
            coco_eval.params.maxDets = [*(x for x in _RECALL_LIMITS if x < self.max_detections), self.max_detections]
            coco_eval.run()
        metrics = dict(zip(_AP_NAMES, coco_eval.stats, strict=False))
        metrics |= _summarize_recall(coco_eval.eval["recall"], coco_eval.params.maxDets)
        precision = coco_eval.eval["precision"][..., 0, -1]  # (IoU, recall, class), over all areas
        metrics |= {f"AP-{name}": precision[..., index].mean() for index, name in enumerate(self.dataset.classes)}
        percentages = {name: 100 * float(value) for name, value in metrics.items() if value >= 0}
        return percentages | {"max_detections": self.max_detections}

    def _build_gt_entries(self) -> list[Entry]:
        entries = []
        for index, record in enumerate(self.dataset.records):
            for annotation in record["annotations"]:
                extra = {key: annotation[key] for key in ("iscrowd", "area", "segmentation") if key in annotation}
                if annotation.get("difficult"):
                    extra["area"] = -1  # outside every area range, so pycocotools ignores it, as VOC requires
                entries.append(_make_entry(index, annotation["category_id"], annotation["bbox"], **extra))
        return entries

    def _build_coco(self, entries: list[Entry]) -> COCO:
        coco = COCO()
        coco.dataset = {
            "images": [record | {"id": index} for index, record in enumerate(self.dataset.records)],
            "categories": [{"id": class_id} for class_id in range(len(self.dataset.classes))],
            # pycocotools treats an annotation ID of 0 as "unmatched".
            "annotations": [entry | {"id": entry_id} for entry_id, entry in enumerate(entries, start=1)],
        }
        coco.createIndex()
        return coco


class ResultsFile(DatasetEvaluator):
    """Write `file` in the format of COCO's test server, mapping each class index to `category_ids`. Has no metrics."""

    def __init__(self, file: Path, category_ids: Sequence[object]) -> None:
        self.file, self.category_ids = file, category_ids
        self.reset()

    def reset(self) -> None:
        self.entries: list[str] = []

    def process(self, inputs: Sequence[dict[str, Any]], outputs: Sequence[dict[str, Any]]) -> None:
        for sample, output in zip(inputs, outputs, strict=True):
            self.entries += map(json.dumps, to_coco_results(output["instances"], sample["image_id"], self.category_ids))

    def evaluate(self) -> None:
        if shards := comm.gather(self.entries):
            write_text(self.file, "[" + ",\n".join(entry for shard in shards for entry in shard) + "]\n")


def to_coco_results(detections: Instances, image_id: object, category_ids: Sequence[object]) -> Iterator[Entry]:
    for entry in instances_to_coco_json(detections.to("cpu"), image_id):
        yield entry | {"category_id": category_ids[entry["category_id"]]}


def assign_category_ids(classes: Sequence[str], *sources: Mapping[str, Any], reserved: Iterable[Any] = ()) -> list[Any]:
    """Give each class the first unused ID that `sources` have for it, or else an integer above all used IDs.

    Args:
        classes: the class names.
        sources: mappings from name to ID, by descending priority.
        reserved: the IDs of other classes. Only the first source may assign them.
    """
    ids: dict[str, Any] = {}
    used: set[str] = set()  # strings, because labeling tools mix 7 and "7"
    for source in sources:
        for name in classes:
            if name not in ids and name in source and str(source[name]) not in used:
                ids[name] = source[name]
                used.add(str(source[name]))
        used.update(map(str, reserved))
    unused = count(max((int(text) for text in used if text.isdecimal()), default=-1) + 1)
    return [ids[name] if name in ids else next(unused) for name in classes]


def merge_category_ids(train: Split, val: Split) -> dict[str, Any]:
    """Return the IDs by name that a checkpoint stores, for splits with the same classes. Empty if they have no IDs."""
    if not (train.category_ids or val.category_ids):
        return {}
    ids = assign_category_ids(train.classes, train.category_ids, val.category_ids)
    return dict(zip(train.classes, ids, strict=True))


def _summarize_recall(recall: np.ndarray, limits: Sequence[int]) -> dict[str, float]:
    """Average the (IoU, class, area, limit) `recall`, which is -1 without ground truth. "AR" uses the last limit."""
    slices = {f"AR{limit}": recall[..., 0, index] for index, limit in enumerate(limits) if limit in _RECALL_LIMITS}
    slices |= {name: recall[..., index, -1] for index, name in enumerate(["AR", "ARs", "ARm", "ARl"])}
    return {name: values[values >= 0].mean() for name, values in slices.items() if (values >= 0).any()}


def _make_entry(image_id: int, class_id: int, box: Sequence[float], **extra: Any) -> Entry:
    width, height = box[2] - box[0], box[3] - box[1]
    entry = {"image_id": image_id, "category_id": class_id, "bbox": [*box[:2], width, height], "area": width * height}
    return entry | extra
