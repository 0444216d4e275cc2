"""`align-det inspect`: visualize label assignment, and the alignment of classification scores with IoUs."""

import logging
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from detectron2.structures import Instances
from PIL import Image
from torch import Tensor

from align_det import assignment
from align_det.commands.run import load_detector
from align_det.data.checks.duplicates import find_identical_files
from align_det.data.dataset_mapper import DatasetMapper
from align_det.data.datasets.discovery import DatasetSource, Source, normalize_sources
from align_det.data.datasets.split import Record, infer_roles
from align_det.data.image_io import find_images, read_image_size, read_record
from align_det.errors import UserError
from align_det.inference import Detector
from align_det.inference.model_loading import is_exported
from align_det.modeling import DenseDetector, RankDETR
from align_det.ops.boxes import boxes_from_centers, compute_side_distances, get_box_centers, get_box_sizes, iou
from align_det.ops.phases import PhaseSwitch
from align_det.structures import Candidates, Grid
from align_det.training.build import create_output_directory
from align_det.training.datasets import TrainingData, remap_split_to_model
from align_det.training.job import Paths, expand_user_path, to_path_list
from align_det.utils.env import isolate_global_state
from align_det.utils.file_io import UniqueNameGenerator, write_image
from align_det.utils.logger import configure_logging
from align_det.utils.text import format_truncated_list
from align_det.visualization import make_image_grid
from align_det.visualization.assignment import (
    AssignedPoints,
    ObjectMaps,
    add_caption,
    draw_assignment,
    draw_object_maps,
)

logger = logging.getLogger(__name__)

_Panels = dict[str, AssignedPoints | str]  # by title: the positives, or why the assigner cannot run

ASSIGNERS = (
    assignment.FCOSAssigner,
    assignment.ATSSAssigner,
    assignment.PAAAssigner,
    assignment.TaskAlignedAssigner,
    assignment.OTAAssigner,
    assignment.AdaptiveAssigner,
)
_MAX_DRAWN_OBJECTS = 12
_ASSIGNMENT_LEGEND = "Dots: positive anchors, colored by object and larger on coarser levels. White ring: ambiguous."
_ALIGNMENT_LEGEND = "Red: the highest-scoring anchor and its box. Blue: the highest-IoU anchor. White: ground truth."


@isolate_global_state()
@configure_logging()
def inspect(
    source: str | PathLike, images: Paths, output: str | PathLike, *, data: Paths | None = None, **options: Any
) -> list[Path]:
    """Visualize each assigner's positive anchors in labeled images, and return the written files.

    Args:
        source: a run directory or a checkpoint.
        images: one or more images or directories.
        output: the output directory.
        data: the dataset with the images' labels. Defaults to the training dataset.
    """
    if is_exported(source):
        raise UserError(f"{source}: an exported file has no assigner to inspect. Use the run that it came from.")
    paths = list(map(expand_user_path, to_path_list(images, "images")))
    data, output = to_path_list(data, "data"), expand_user_path(output)
    detector = load_detector(source, options)
    if not isinstance(detector.model, DenseDetector | RankDETR):
        raise UserError("inspect supports dense detectors and Rank-DETR. An R-CNN assigns proposals, not anchors.")
    files = [file for path in paths for file in (find_images(path) if path.is_dir() else [path])]
    if not files:
        raise UserError(f"{format_truncated_list(paths)}: holds no images.")
    records = _find_records(files, detector, data or detector.trained.cfg.dataloader.source)
    create_output_directory(output, "--output")
    names, output_files = UniqueNameGenerator(), []
    for file, record in records.items():
        name = names.generate(file.stem)
        with torch.no_grad(), detector.precision.kernel_context(), detector.precision.autocast():
            visualizations, summary = _inspect_record(detector, record)
        for kind, visualization in visualizations.items():
            output_files.append(output / f"{name}_{kind}.png")
            write_image(output_files[-1], visualization)
        logger.info("%s: %s", file, summary)
    logger.info("The visualizations are in %s.", output)
    return output_files


def _find_records(files: Sequence[Path], detector: Detector, source: Source) -> dict[Path, Record]:
    """Match `files` to dataset records by content, so that a copy matches and a name collision does not."""
    for file in files:
        read_image_size(file)  # raises if the file is not an image
    sources: Sequence[str | None] = normalize_sources(source)
    datasets = {given: DatasetSource.find(given) for given in sources or [None]}
    splits = [(given, name) for given, dataset in datasets.items() for name in dataset.readers]
    splits += [(given, "val") for given, dataset in datasets.items() if dataset.unsplit_name]  # the holdout
    records: dict[Path, Record] = {}
    training = TrainingData.from_config(detector.trained.stored_config, detector.trained.origin)
    for given, name in sorted(splits, key=lambda pair: infer_roles(pair[1]) != {"val"}):  # the smallest, usually
        remaining = [str(file) for file in files if file not in records]
        if remaining:
            split = remap_split_to_model(training.read_split(given, name), detector)
            by_file = {record["file_name"]: record for record in split.records}
            matches = find_identical_files(remaining, list(by_file))
            records |= {Path(file): by_file[duplicate] for file, duplicate in matches}
    missing = [file for file in files if file not in records]
    if missing:
        origins = format_truncated_list(dataset.origin for dataset in datasets.values())
        raise UserError(
            f"{format_truncated_list(missing)}: not in {origins}. Name the dataset with its labels as --data DATA."
        )
    return {file: records[file] for file in files}


def _inspect_record(detector: Detector, record: Record) -> tuple[dict[str, Image.Image], str]:
    model = detector.model
    sample = DatasetMapper(detector.trained.augmentations, model.input_format, with_labels=True)(record)
    gt, image = sample["instances"], Image.fromarray(read_record(record))
    to_image = torch.tensor(image.size * 2) / torch.tensor(gt.image_size[::-1] * 2)
    assignments, candidates, grid = (_assign_anchors if isinstance(model, DenseDetector) else _match_queries)(
        model, sample
    )

    panels = []
    for title, positives in assignments.items():
        if isinstance(positives, AssignedPoints):
            boxes = None if positives.boxes is None else positives.boxes * to_image
            positives = replace(positives, points=positives.points * to_image[:2], boxes=boxes)
        panels.append(draw_assignment(image, gt.gt_boxes.tensor * to_image, title, positives))
    panel_grid = make_image_grid(panels, columns=min(3, len(panels)))
    visualizations = {"assignment": add_caption(panel_grid, _ASSIGNMENT_LEGEND)}
    objects = list(_compute_object_maps(candidates, grid, gt, detector.classes, to_image))
    if not objects:
        return visualizations, "it has no labeled objects."
    strips = [draw_object_maps(image, maps) for maps in objects[:: -(-len(objects) // _MAX_DRAWN_OBJECTS)]]
    visualizations["alignment"] = add_caption(make_image_grid(strips, columns=min(2, len(strips))), _ALIGNMENT_LEGEND)
    aligned = sum(maps.is_aligned for maps in objects)
    return visualizations, f"the highest-scoring anchor has the highest IoU for {aligned} of {len(objects)} objects."


def _assign_anchors(model: Any, sample: dict[str, Any]) -> tuple[_Panels, Candidates, Grid | None]:
    batch = model.collate([sample])
    predictions, targets = model.outputs(batch.images), batch.targets
    assigners = {kind.display_name: kind() for kind in ASSIGNERS}
    is_phased = isinstance(model.assigner, assignment.PhasedAssigner)
    trained_assigner = model.assigner.second if is_phased else model.assigner
    if trained_assigner is not None:
        assigners[trained_assigner.display_name] = trained_assigner

    assignments: _Panels = {}
    for name, assigner in assigners.items():
        title = f"{name} (trained with)" if assigner is trained_assigner else name
        incompatibility = assigner.objection(model.head.traits)
        if incompatibility:
            assignments[title] = incompatibility
        else:
            result = assigner(predictions, targets)
            fields = predictions.grid.points, result.matched[0], predictions.grid.levels, result.ambiguous[0]
            assignments[title] = AssignedPoints(
                *(field[result.positive[0] | result.ambiguous[0]].cpu() for field in fields)
            )
    return assignments, model.get_candidates(predictions, batch.images.sizes)[0], predictions.grid


def _match_queries(model: Any, sample: dict[str, Any]) -> tuple[_Panels, Candidates, Grid | None]:
    group, gt = model.predict_query_groups(model.collate([sample]))[0], sample["instances"]
    candidates = model.postprocessor.get_candidates(group.logits[-1, 0], group.boxes[-1, 0], gt.image_size)
    matcher, assignments = deepcopy(model.matcher), {}
    for title, fraction in [("Standard cost", 1), ("High-order cost", 0)]:
        matcher.switch = PhaseSwitch(fraction, title)
        matcher.switch.update_phase(0, 1)
        queries = matcher([group])[0][-1, 0, 0].cpu()
        objects = (queries >= 0).nonzero().squeeze(1)
        boxes = candidates.boxes.cpu()[queries[objects]]
        assignments[title] = AssignedPoints(
            get_box_centers(boxes), objects, torch.ones_like(objects), objects < 0, boxes
        )
    return dict(assignments), candidates, None


def _compute_object_maps(
    candidates: Candidates, grid: Grid | None, gt: Instances, classes: Sequence[str], to_image: Tensor
) -> Iterator[ObjectMaps]:
    """Yield each object's maps: of each cell's best anchor on the best-scoring level, or of the nearby queries."""
    boxes = candidates.boxes.cpu()
    points = get_box_centers(boxes) if grid is None else grid.points.cpu()
    for box, class_id in zip(gt.gt_boxes.tensor, gt.gt_classes.tolist(), strict=True):
        scores = candidates.get_class_scores(torch.full((len(boxes),), class_id, device=candidates.boxes.device)).cpu()
        depth, name = compute_side_distances(points, box).amin(1), classes[class_id]
        visible = (depth > 0) | (depth == depth.max())  # a tiny box may contain no anchor point
        sides = get_box_sizes(box).max().expand(len(boxes)) / 12 if grid is None else grid.strides.cpu()
        if grid is not None:
            stride = sides[scores.where(visible, -1).argmax()]
            by_cell = scores.view(-1, grid.anchors_per_cell)
            visible &= (sides == stride) & (by_cell == by_cell.amax(1, keepdim=True)).flatten()
            name += f", stride {stride:.0f}"
        cells, predicted = boxes_from_centers(points[visible], sides[visible].unsqueeze(1)), boxes[visible]
        yield ObjectMaps(
            name, box * to_image, cells * to_image, scores[visible], iou(predicted, box), predicted * to_image
        )
