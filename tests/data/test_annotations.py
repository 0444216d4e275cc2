"""Annotation parsing: unambiguous labels are read, and ambiguous ones raise an error."""

import json

import numpy as np
import pytest

from align_det.data import load_split
from tests.data.writers import (
    LABELS,
    describe_problems,
    get_labels,
    get_load_error,
    make_coco_content,
    write_coco,
    write_cvat,
    write_images,
    write_labelme,
    write_voc,
    write_yolo,
)

YAML = "train: train/images\nval: valid/images\n"


def make_random_boxes():
    """Return (40, 4) xyxy boxes that fit the 40x32 images."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(6, 16, (40, 2))
    corners = rng.integers(0, [41, 33] - sizes)
    return np.hstack([corners, corners + sizes])


def encode_boxes(corners, box_mode):
    starts, ends = corners[:, :2], corners[:, 2:]
    first = (starts + ends) / 2 if "center" in box_mode else starts
    return np.hstack([first, ends if box_mode == "two corners" else ends - starts])


def write_yolo_rows(root, rows, config=f"{YAML}names: [cat, dog]"):
    for file in write_yolo(root, config=config).glob("train/labels/*"):
        file.write_text("\n".join(rows) if file.stem == "a" else "")
    return str(root)


@pytest.mark.parametrize("box_mode", ["two corners", "a corner and a size", "a center and a size"])
@pytest.mark.parametrize(
    ("format_name", "expected_mode"), [("coco", "a corner and a size"), ("yolo", "a center and a size")]
)
def test_load_split_wrong_box_mode_raises_user_error(tmp_path, format_name, expected_mode, box_mode):
    boxes = encode_boxes(make_random_boxes(), box_mode)
    if format_name == "coco":
        labels = [{"image_id": 0, "category_id": 2, "bbox": box} for box in boxes.tolist()]
        write_coco(tmp_path, content=make_coco_content() | {"annotations": labels})
    else:
        write_yolo_rows(tmp_path, ["0 {} {} {} {}".format(*box) for box in boxes / [40, 32, 40, 32]])
    if box_mode == expected_mode:
        assert load_split(str(tmp_path), "train").num_boxes == 40
    else:
        assert f"its boxes seem to be {box_mode}" in get_load_error(tmp_path, "train")


def test_coco_corner_boxes_inside_image_are_detected_by_area(tmp_path):
    labels = [{"image_id": 0, "category_id": 2, "bbox": [x, 4, x + 8, 14], "area": 80} for x in (2, 5)]
    write_coco(tmp_path, content=make_coco_content() | {"annotations": labels})
    assert "seem to be two corners" in get_load_error(tmp_path, "train")


BOX = "0 0.5 0.5 0.5 0.5"


@pytest.mark.parametrize("extra_values", ["0.4 0.4 2", "0.4 0.4 2 0 0 0", "0.4 0.4 1 0.6 0.6 1"])
def test_yolo_keypoints_with_visibility_flags_are_read_as_boxes(tmp_path, extra_values):
    data = write_yolo_rows(tmp_path, [f"{BOX} {extra_values}"])
    assert get_labels(load_split(data, "train"))["a"] == [("cat", 10, 8, 30, 24)]
    assert "Rows with keypoints, read as boxes" in describe_problems(data)


@pytest.mark.parametrize("extra_values", ["0.4 0.4 0.6 0.7", "0.4 0.4 0.97 0.6 0.6 0.88", "0.93 1", "0.4 0.4 2 0.93"])
def test_yolo_ambiguous_long_row_requires_config_key(tmp_path, extra_values):
    rows = [f"{BOX} {extra_values}"]
    assert "a.txt, line 1: could be a polygon, or a box" in get_load_error(write_yolo_rows(tmp_path, rows), "train")
    boxes = load_split(write_yolo_rows(tmp_path, rows, f"{YAML}names: [cat, dog]\nkpt_shape: [2, 2]"), "train")
    assert get_labels(boxes)["a"] == [("cat", 10, 8, 30, 24)]
    polygons = load_split(
        write_yolo_rows(tmp_path, rows, f"{YAML}names: [cat, dog]\ntask: segment"), "train", masks=True
    )
    assert len(polygons.records[0]["annotations"][0]["segmentation"][0]) == 4 + len(extra_values.split())


def test_yolo_keypoints_among_polygons_are_read_as_boxes(tmp_path):
    data = write_yolo_rows(tmp_path, [f"{BOX} 0.4 0.4 2 0.6 0.6 1", "1 0 0 0.5 0 0.5 0.5"])
    assert get_labels(load_split(data, "train"))["a"] == [("cat", 10, 8, 30, 24), ("dog", 0, 0, 20, 16)]


def test_yolo_centered_rotated_box_is_read_as_polygon(tmp_path):
    data = write_yolo_rows(tmp_path, ["0 0.5 0.375 0.6 0.5 0.5 0.625 0.4 0.5"])
    assert get_labels(load_split(data, "train"))["a"] == [("cat", 16, 12, 24, 20)]


def test_yolo_duplicate_rows_are_dropped_with_numbered_classes(tmp_path):
    data = write_yolo_rows(tmp_path, [BOX, BOX, BOX.replace("0 ", "1 ", 1)], f"{YAML}nc: 2")
    assert get_labels(load_split(data, "train"))["a"] == [("0", 10, 8, 30, 24), ("1", 10, 8, 30, 24)]
    assert "Duplicate boxes dropped" in describe_problems(data)


@pytest.mark.parametrize("names", ["[cat, null]", "[cat, ~]", "[cat, '']", "{0: cat, 1: }"])
def test_yolo_null_class_name_raises_user_error(tmp_path, names):
    assert "class 1 has no name" in get_load_error(write_yolo_rows(tmp_path, [], f"{YAML}names: {names}"), "train")


def test_yolo_quoted_null_is_a_class_name(tmp_path):
    assert load_split(write_yolo_rows(tmp_path, [], f"{YAML}names: [cat, 'null']"), "train").classes == ("cat", "null")


def test_yolo_missing_class_list_error_names_classes_txt(tmp_path):
    (write_yolo(tmp_path, "{kind}/{split}") / "data.yaml").unlink()
    assert "classes.txt" in get_load_error(tmp_path, "train")


def test_yolo_blank_line_in_class_list_raises_user_error(tmp_path):
    (write_yolo(tmp_path, "{kind}/{split}") / "data.yaml").unlink()
    (tmp_path / "classes.txt").write_text("cat\n\ndog\n")
    assert "classes.txt: line 2 is empty" in get_load_error(tmp_path, "train")


@pytest.mark.parametrize("name", [None, "", " ", ["dog"]])
def test_coco_unnamed_category_is_reported_once(tmp_path, name):
    content = make_coco_content()
    content["categories"][0]["name"] = name
    message = get_load_error(write_coco(tmp_path, content=content), "train")
    assert "its class has no name" in message
    assert "\n" not in message


def test_coco_supercategory_with_instances_is_kept(tmp_path):
    content = make_coco_content()
    content["categories"][0]["supercategory"], content["categories"][1]["supercategory"] = "none", "dog"
    assert get_labels(load_split(str(write_coco(tmp_path, content=content)), "train")) == LABELS


def test_load_split_cvat_rotation_returns_axis_aligned_box(tmp_path):
    content = make_coco_content()
    content["annotations"][0]["attributes"] = {"occluded": False, "rotation": 90.0}
    coco, voc = write_coco(tmp_path / "coco", content=content), write_voc(tmp_path / "voc")
    rotation = "<attributes><attribute><name>rotation</name><value>270</value></attribute></attributes>"
    file = voc / "Annotations/a.xml"
    file.write_text(file.read_text().replace("</object>", f"{rotation}</object>", 1))
    for data in (coco, voc):
        assert get_labels(load_split(str(data), "train"))["a"][0] == ("cat", 0, 10, 24, 26)
        assert "Rotated boxes" in describe_problems(data)


def test_coco_cvat_brush_mask_clears_iscrowd(tmp_path):
    content = make_coco_content()
    for label in content["annotations"][:2]:
        label.update(iscrowd=1, segmentation={"counts": [0, 1280], "size": [32, 40]})
    content["annotations"][0]["attributes"] = {"occluded": False}
    split = load_split(str(write_coco(tmp_path, content=content)), "train")
    assert [label["iscrowd"] for label in split.records[0]["annotations"]] == [0, 1]


def test_cvat_shapes_are_converted_to_boxes(tmp_path):
    shapes = [
        '<box label="cat" xtl="10" ytl="14" xbr="30" ybr="18" rotation="90"/>',
        '<ellipse label="cat" cx="20" cy="16" rx="5" ry="5" rotation="45"/>',
        '<mask label="dog" rle="0, 12" left="2" top="3" width="4" height="3"/>',
        '<polygon label="dog" points="1,1;9,1;9,5" group_id="3"/>',
        '<polygon label="dog" points="20,9;24,9;24,12" group_id="3"/>',
        '<polyline label="dog" points="1,1;9,9"/>',
    ]
    data = write_cvat(tmp_path, extra_shapes="".join(shapes))
    expected = [("cat", 18, 6, 22, 26), ("cat", 15, 11, 25, 21), ("dog", 2, 3, 6, 6), ("dog", 1, 1, 24, 12)]
    assert get_labels(load_split(str(data / "annotations.xml"), "train"))["c"] == expected
    assert "image 'c.jpg': has a <polyline>" in describe_problems(data)


def test_labelme_shapes_are_converted_to_boxes(tmp_path):
    shapes = [
        {"label": "cat", "shape_type": "circle", "points": [[20, 16], [23, 20]]},
        {"label": "dog", "shape_type": "polygon", "points": [[1, 1], [9, 1], [9, 5]], "group_id": 0},
        {"label": "dog", "points": [[20, 9], [24, 9], [24, 12]], "group_id": 0},
        {"label": "nose", "shape_type": "point", "points": [[3, 3]]},
    ]
    (write_labelme(tmp_path) / "c.json").write_text(json.dumps({"shapes": shapes, "imagePath": "old name.jpg"}))
    split = load_split(str(tmp_path), "all")
    assert split.classes == ("cat", "dog")
    assert get_labels(split)["c"] == [("cat", 15, 11, 25, 21), ("dog", 1, 1, 24, 12)]
    assert "c.json, shape 4: is a point of 'nose'" in describe_problems(tmp_path)


def test_labelme_unknown_shape_type_raises_user_error(tmp_path):
    shape = {"label": "cat", "shape_type": "blob", "points": [[20, 16], [23, 20]]}
    (write_labelme(tmp_path) / "c.json").write_text(json.dumps({"shapes": [shape]}))
    assert "shape 1: its shape_type 'blob' is not a Labelme shape type" in get_load_error(tmp_path, "all")


def test_labelme_empty_file_raises_user_error(tmp_path):
    (write_labelme(tmp_path) / "c.json").write_text("")
    assert "c.json: not valid JSON" in get_load_error(tmp_path, "all")


@pytest.mark.parametrize(
    ("name", "text", "fragment"),
    [
        ("train.json", '[{"id": 1, "annotations": [{"completed_by": 1}]}]', "Label Studio JSON. Export"),
        ("train/_annotations.createml.json", '[{"annotations": [{"coordinates": {}}]}]', "CreateML JSON. Export"),
        ("annotations/default.json", '{"categories": {"label": {}}, "items": [{"annotations": []}]}', "Datumaro"),
        ("via.json", '{"a.jpg1": {"regions": [{"shape_attributes": {}}]}}', "VGG Image Annotator"),
        ("train/_annotations.csv", "filename,width,height,class,xmin,ymin,xmax,ymax", "boxes in CSV. Export"),
        ("label_2/a.txt", "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64 -0.65 1.71 46.7 -1.5", "KITTI"),
        ("gt/gt.txt", "1,1,912,484,97,109,0,7,1", "MOT or VisDrone"),
        ("annotations.xml", "<annotations><track/></annotations>", 'Export "CVAT for images 1.1"'),
        ("export.zip", "PK", "archive. Extract it"),
    ],
)
def test_load_split_unsupported_format_error_names_format(tmp_path, name, text, fragment):
    write_images(tmp_path / "images")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    message = get_load_error(tmp_path, "train")
    assert message.startswith(f"{tmp_path / name}: ")
    assert fragment in message


def iter_mutations(content, bad_value):
    items = content.items() if isinstance(content, dict) else list(enumerate(content))[:1]
    for key, value in items:
        inner = iter_mutations(value, bad_value) if isinstance(value, dict | list) else []
        for replacement in (bad_value, *inner):
            changed = content.copy()
            changed[key] = replacement
            yield changed


@pytest.mark.parametrize("bad_value", [None, 7, "1234", [[1]], {"a": 1}, 1e400])
@pytest.mark.parametrize(("write", "name"), [(write_coco, "train.json"), (write_labelme, "a.json")])
def test_check_wrong_json_type_error_names_file(tmp_path, write, name, bad_value):
    file = write(tmp_path) / name
    fatal_lines = []
    for content in iter_mutations(json.loads(file.read_text()), bad_value):
        file.write_text(json.dumps(content))
        fatal_lines += [line for line in describe_problems(tmp_path).splitlines() if line.startswith("FATAL")]
    assert fatal_lines
    assert all(str(tmp_path) in line for line in fatal_lines)


@pytest.mark.parametrize(
    ("declared", "actual"), [("utf-8", "cp1252"), (None, "cp1252"), ("utf-16", "utf-8"), ("nonesuch", "utf-8")]
)
def test_voc_wrong_encoding_error_recommends_utf8(tmp_path, declared, actual):
    file = write_voc(tmp_path) / "Annotations/a.xml"
    declaration = f'<?xml version="1.0" encoding="{declared}"?>' if declared else ""
    file.write_text(declaration + file.read_text().replace("cat", "café"), encoding=actual)
    message = get_load_error(tmp_path, "train")
    assert all(fragment in message for fragment in ("a.xml: ", "encoding", "Save it as UTF-8"))
