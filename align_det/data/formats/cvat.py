"""Reader for the "CVAT for images 1.1" XML format."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from align_det.data.checks.problems import PARSE_ERRORS, DataError, Problem, describe_error
from align_det.data.datasets.split import Split, SplitReaders, infer_roles, make_annotation, make_record
from align_det.data.formats import common, paths
from align_det.data.formats.common import ROTATED_BOX_REPAIR, UNSUPPORTED_SHAPE_REPAIR
from align_det.data.image_io import IMAGE_SUFFIXES
from align_det.errors import UserError

UNUSED_REASONS = "no XML file lists them", "they belong to no split"
_LABELS_WITHOUT_BOXES = ("tag", "points", "polyline", "skeleton", "cuboid")


def search_splits(source: Path) -> SplitReaders:
    """Find the splits of an XML file, or of those in `source` and its subdirectories. A project has several subsets."""
    directories = [] if source.is_file() else [source, *paths.list_subdirectories(source)]
    files = [file for x in directories for file in paths.list_directory(x, ".xml")] if directories else [source]
    readers: SplitReaders = {}
    for file in filter(_is_cvat, files):
        root = _load_xml(file)
        subsets = defaultdict(list)
        for node in root.findall("image"):
            subsets[node.get("subset", "").strip()].append(node)
        default_name = file.stem if infer_roles(file.stem) or source in (file, file.parent) else file.parent.name
        for subset, nodes in subsets.items():
            name = subset if infer_roles(subset) or len(subsets) > 1 else default_name
            if name in readers:
                raise UserError(f"{source}: several CVAT files contain a {name!r} split. Export them as one project.")
            origin = f"{file} ({subset or name})" if len(subsets) > 1 else str(file)
            readers[name] = partial(_read_subset, origin, file, subset or name, _parse_class_names(root), nodes)
    return readers


def _is_cvat(file: Path) -> bool:
    if file.suffix.lower() != ".xml" or b"<bndbox" in paths.read_header(file):
        return False
    tag = common.read_root_tag(file)
    return tag == "annotations" or (not tag and file.name == "annotations.xml")


def _load_xml(file: Path) -> Element:
    try:
        root = common.read_xml(file, paths.MAX_SPLIT_FILE_BYTES)
    except ValueError as error:
        raise DataError([Problem(str(file), f"{error}. Fix the file, or export it again.")]) from None
    if root.find("track") is not None:
        raise UserError(f'{file}: contains tracks ("CVAT for video"). Export "CVAT for images 1.1", with images.')
    return root


def _parse_class_names(root: Element) -> list[str]:
    labels = (x for x in root.iterfind("meta/*/labels/label") if x.findtext("type") not in _LABELS_WITHOUT_BOXES)
    return [name for label in labels if (name := label.findtext("name", "").strip())]


def _read_subset(origin: str, file: Path, subset: str, classes: list[str], nodes: list[Element]) -> Split:
    root = paths.get_dataset_root(file)
    images = paths.find_child(root, "images") or root / "images"
    finder = paths.ImageFinder([images / subset, root / subset, images, root], [images / subset, images, root])
    records, problems = [], []
    for node in nodes:
        location = f"image {node.get('name')!r}"
        try:
            name = node.attrib["name"]
            has_suffix = name.lower().endswith(tuple(IMAGE_SUFFIXES))
            size = (round(float(node.get(side) or 0)) for side in ("width", "height"))
            image = finder.find(name if has_suffix else f"{name}.png")  # video frames are listed without a suffix
            records.append(make_record(image, name, *size))
            annotations = []
            for shape in node:
                annotation = _parse_shape(shape)
                if annotation is None:
                    problems.append(Problem(str(file), f"has a <{shape.tag}>.", UNSUPPORTED_SHAPE_REPAIR, location))
                    continue
                annotations.append(annotation)
                if _parse_rotation(shape):
                    problems.append(Problem(str(file), f"its <{shape.tag}> is rotated.", ROTATED_BOX_REPAIR, location))
            records[-1]["annotations"] = common.merge_polygon_groups(annotations)
        except PARSE_ERRORS as error:
            problems.append(Problem(str(file), f"{describe_error(error)}. Fix or remove it.", place=location))
    return Split(
        origin,
        common.assign_class_ids(records, classes),
        records,
        problems=problems + finder.get_problems(file),
        label_files=[str(file)],
        fallback_paths=finder.fallback_paths,
    )


def _parse_shape(shape: Element) -> common.Annotation | None:
    if shape.tag == "polygon":
        points = [float(value) for point in shape.attrib["points"].split(";") for value in point.split(",")]
        name, group = common.parse_class_name(shape.get("label")), shape.get("group_id", "0")
        return common.make_polygon_annotation(points, name, None if group == "0" else group)
    if shape.tag == "box":
        box = [float(shape.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr")]
    elif shape.tag == "ellipse":
        x, y, radius_x, radius_y = (float(shape.attrib[key]) for key in ("cx", "cy", "rx", "ry"))
        box = [x - radius_x, y - radius_y, x + radius_x, y + radius_y]
    elif shape.tag == "mask":
        x, y, width, height = (float(shape.attrib[key]) for key in ("left", "top", "width", "height"))
        box = [x, y, x + width, y + height]
    else:
        return None
    if degrees := _parse_rotation(shape):
        box = common.compute_rotated_bounds(box, degrees, is_ellipse=shape.tag == "ellipse")
    return make_annotation(box, 0, name=common.parse_class_name(shape.get("label")))


def _parse_rotation(shape: Element) -> float:
    return float(shape.get("rotation") or 0)
