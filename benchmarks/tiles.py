"""What tiles are worth: a split's images scored singly, as mosaics, and enlarged as by a better camera.

python -m benchmarks.tiles RUN DATA [--split val] [--images N] [--sahi] [--enlarged]

`--sahi` adds SAHI's slicing around the same model, at the same scale. It needs `pip install sahi`.
"""

import argparse
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from align_det import Detector, keep_freed_memory
from align_det.data import Split, load_split
from align_det.data.datasets.split import Record, make_annotation, make_record
from align_det.data.image_io import read_record
from align_det.evaluation import APEvaluator

_MOSAIC = 3840, 2880  # the largest width and height
_DETECTIONS_PER_IMAGE = 100  # a mosaic may have as many for each image in it
_ZOOM = 6
Detect = Callable[[np.ndarray], Instances]


def pack_images(records: list[Record]) -> Iterator[list[tuple[Record, int, int]]]:
    """Each mosaic's images with their left and top. They stand in rows, tallest first, so that few gaps remain."""
    shuffled = [records[index] for index in np.random.default_rng(0).permutation(len(records))]
    mosaic, left, top, row_height = [], 0, 0, 0
    for record in sorted(shuffled, key=lambda record: -record["height"]):
        if left + record["width"] > _MOSAIC[0]:
            left, top, row_height = 0, top + row_height, 0
        if top + record["height"] > _MOSAIC[1]:
            yield mosaic
            mosaic, top = [], 0
        mosaic.append((record, left, top))
        left, row_height = left + record["width"], max(row_height, record["height"])
    yield mosaic


def shift_annotations(record: Record, zoom: float = 1, left: int = 0, top: int = 0) -> list[dict]:
    return [
        make_annotation((np.multiply(label["bbox"], zoom) + (left, top) * 2).tolist(), label["category_id"])
        for label in record["annotations"]
    ]


def build_mosaics(split: Split) -> tuple[Split, list[np.ndarray]]:
    """Each record also says how many `images` it holds."""
    records, visualizations = [], []
    for index, mosaic in enumerate(pack_images(split.records)):
        width = max(left + record["width"] for record, left, _ in mosaic)
        height = max(top + record["height"] for record, _, top in mosaic)
        visualizations.append(np.full((height, width, 3), 114, np.uint8))
        records.append(make_record("", index, width, height) | {"images": len(mosaic)})
        for record, left, top in mosaic:
            visualizations[-1][top : top + record["height"], left : left + record["width"]] = read_record(record)
            records[-1]["annotations"] += shift_annotations(record, 1, left, top)
    return replace(split, records=records), visualizations


def upscale_images(split: Split) -> tuple[Split, Iterator[np.ndarray]]:
    records = [
        record
        | {
            "width": _ZOOM * record["width"],
            "height": _ZOOM * record["height"],
            "annotations": shift_annotations(record, _ZOOM),
        }
        for record in split.records
    ]
    resize = partial(cv2.resize, dsize=None, fx=_ZOOM, fy=_ZOOM, interpolation=cv2.INTER_CUBIC)
    return replace(split, records=records), (resize(read_record(record)) for record in split.records)


def compute_ap(split: Split, detections: Iterable[Instances]) -> dict[str, float]:
    limits = [_DETECTIONS_PER_IMAGE * record.get("images", 1) for record in split.records]
    evaluator = APEvaluator(dataset=split, max_detections=max(limits))
    for record, instances, limit in zip(split.records, detections, limits, strict=True):
        evaluator.process([record], [{"instances": instances[:limit]}])
    return evaluator.evaluate()["bbox"]


def build_sahi_predictor(detector: Detector, side: int, **options: object) -> Detect:
    """SAHI's defaults: an overlap of a fifth, and the whole image too."""
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction

    class Adapter(DetectionModel):
        def load_model(self) -> None:
            self.model = detector

        def perform_inference(self, image: np.ndarray) -> None:
            self._original_predictions = detector(image)

        def _create_object_prediction_list_from_original_predictions(self, shift_amount_list, full_shape_list) -> None:
            detections = self._original_predictions
            shift, shape = (np.reshape(values, 2).tolist() for values in (shift_amount_list, full_shape_list))
            rows = zip(
                detections.pred_boxes.tensor.tolist(),
                detections.pred_classes.tolist(),
                detections.scores.tolist(),
                strict=True,
            )
            self._object_prediction_list_per_image = [
                [
                    ObjectPrediction(box, index, str(index), score=score, shift_amount=shift, full_shape=shape)
                    for box, index, score in rows
                ]
            ]

    model = Adapter(confidence_threshold=detector.score_threshold, device="cpu")

    def detect(pixels: np.ndarray) -> Instances:
        detections = get_sliced_prediction(pixels, model, side, side, verbose=0, **options).object_prediction_list
        detections.sort(key=lambda prediction: -prediction.score.value)
        return Instances(
            pixels.shape[:2],
            pred_boxes=Boxes(torch.tensor([prediction.bbox.to_xyxy() for prediction in detections]).view(-1, 4)),
            scores=torch.tensor([prediction.score.value for prediction in detections]),
            pred_classes=torch.tensor([prediction.class_id.id for prediction in detections], dtype=torch.int64),
        )

    return detect


def report(title: str, split: Split, detections: Iterable[Instances]) -> None:
    """Print the AP of `detections`, a lazy iterable, and the time to consume it."""
    start = time.perf_counter()
    detections = list(detections)
    seconds, metrics = time.perf_counter() - start, compute_ap(split, detections)
    print(f"| {title} | {metrics['AP']:.1f} | {metrics['AP50']:.1f} | {seconds:.1f} s |", flush=True)


def compare(run: str, split: Split, *, sahi: bool, with_enlarged: bool, **options: object) -> None:
    tiled, whole = (Detector.load(run, tile=tile, **options) for tile in ("auto", "off"))
    if tiled.tiling.frame is None:
        raise SystemExit(f"{run} has no record of its training sizes.")
    split = split.with_classes(tiled.classes)
    joined, visualizations = build_mosaics(split)
    for threshold in (0.0, tiled.trained.best_threshold):
        tiled.score_threshold = whole.score_threshold = threshold
        if not threshold:
            tiled.prepare_for_scoring(_DETECTIONS_PER_IMAGE * max(record["images"] for record in joined.records))
        print(f"\n| From a score of {threshold:g} | AP | AP50 | Time |\n|---|---|---|---|")
        report(f"{len(split.records)} images, singly", split, whole.stream([read_record(x) for x in split.records]))
        report(f"As {len(visualizations)} mosaics, whole", joined, map(whole, visualizations))
        report("In tiles", joined, map(tiled, visualizations))
        if sahi:
            report("In SAHI's slices", joined, map(build_sahi_predictor(whole, tiled.tiling.frame), visualizations))
        if with_enlarged:
            for title, detector in [("whole", whole), ("by default", tiled)]:
                larger, images = upscale_images(split)
                before = detector.tiling.num_tiled_images
                report(f"Enlarged {_ZOOM} times, {title}", larger, map(detector, images))
            print(f"\n{tiled.tiling.num_tiled_images - before} of the enlarged images were tiled.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--split", default="val")
    parser.add_argument("--images", type=int, help="only the split's first so many")
    parser.add_argument("--sahi", action="store_true")
    parser.add_argument("--enlarged", action="store_true")
    args = parser.parse_args()
    keep_freed_memory()  # as the commands do
    split = load_split(args.data, args.split)
    compare(args.run, replace(split, records=split.records[: args.images]), sahi=args.sahi, with_enlarged=args.enlarged)


if __name__ == "__main__":
    main()
