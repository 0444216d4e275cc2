import json
import shutil

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances

from align_det.data import load_split
from tests.data.writers import (
    LABELS,
    get_labels,
    get_load_error,
    make_coco_content,
    write_coco,
    write_crowdhuman,
    write_cvat,
    write_labelme,
    write_voc,
    write_yolo,
)
from tests.helpers import get_error_message, get_shared_data

SPLIT_LAST_LAYOUT = "{kind}/{split}"


def write_yolo_with_lists(root):
    write_yolo(root, SPLIT_LAST_LAYOUT, "train: train.txt\nval: [lists/val.txt]\nnames: [cat, dog]")
    (root / "lists").mkdir()
    (root / "train.txt").write_text("".join(f"./images/train/{name}.jpg\n" for name in LABELS))
    (root / "lists/val.txt").write_text("".join(f"C:\\set\\images\\valid\\{name}.jpg\r\n" for name in LABELS))


def write_yolo_without_yaml(root):
    (write_yolo(root, SPLIT_LAST_LAYOUT) / "data.yaml").unlink()
    (root / "classes.txt").write_text("cat\ndog\n\n")
    (root / "notes.json").write_text('{"categories": [], "info": {}}')


def write_darknet(root):
    (write_yolo(root, "obj_{split}_data") / "data.yaml").unlink()
    (root / "obj.names").write_text("cat\ndog\n")
    (root / "obj.data").write_text("classes = 2\ntrain = data/train.txt\nvalid=data/valid.txt\nnames = data/obj.names")
    for split in ("train", "valid"):
        (root / f"{split}.txt").write_text("".join(f"data/obj_{split}_data/{name}.jpg\n" for name in LABELS))


def write_darknet_without_config(root):
    write_darknet(root)
    (root / "obj.data").unlink()


def write_labelimg(root, name="classes.txt"):
    (write_yolo(root, "{split}") / "data.yaml").unlink()
    for split in ("train", "valid"):
        (root / split / name).write_text("cat\ndog\n")


def write_yolo_with_image_lists(root):
    lists = {x: [f"images/{x}/{name}.jpg" for name in LABELS] for x in ("train", "valid")}
    write_yolo(root, SPLIT_LAST_LAYOUT, json.dumps(lists | {"names": ["cat", "dog"]}, ensure_ascii=False))


def write_yolo_in_other_letter_case(root):
    write_yolo(root, SPLIT_LAST_LAYOUT, "train: images/train\nval: Images/Valid\nnames: [cat, dog]")
    (root / "labels/train").rename(root / "labels/TRAIN")
    (root / "labels").rename(root / "Labels")


def write_voc_with_wrapped_objects(root):
    for file in write_voc(root).rglob("*.xml"):
        file.write_text(file.read_text().replace("</size>", "</size><objects>").replace("</anno", "</objects></anno"))


def write_voc_with_class_lists(root, split_lists=("t1_train", "t1_val")):
    (write_voc(root, lists=split_lists) / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
    for name in ("cat_train", "cat_val", "dog_train", "dog_val"):
        (root / f"ImageSets/Main/{name}.txt").write_text("a  1\nb é -1\nc -1\n")


def write_voc_with_lists_of_paths(root):
    write_voc(root, lists=())
    for split in ("train", "val"):
        (root / f"{split}.txt").write_text("JPEGImages/a.jpg Annotations/a.xml\nJPEGImages/b é.jpg\nc.jpg")


def write_coco_with_image_tags(root):
    write_coco(root, "annotations/instances_{}.json", "images/{}")
    for split in ("train", "val"):
        tags = make_coco_content() | {"annotations": [{"image_id": 0, "category_id": 2}]}
        (root / f"annotations/labels_{split}.json").write_text(json.dumps(tags))


def make_train_val_writer(write, labels, images, **options):
    return lambda root: [write(root, labels.format(x), images.format(x), **options) for x in ("train", "valid")]


LAYOUTS = {
    "coco with image tags": write_coco_with_image_tags,
    "cvat project": write_cvat,
    "cvat tasks": lambda root: [write_cvat(root / split, [""]) for split in ("train", "val")],
    "darknet": write_darknet,
    "darknet without obj.data": write_darknet_without_config,
    "darknet from roboflow": lambda root: write_labelimg(root, "_darknet.labels"),
    "darknet, nested": lambda root: write_darknet(root / "export"),
    "labelimg": write_labelimg,
    "labelme": make_train_val_writer(write_labelme, "{}", "{}"),
    "labelme, separate label directory": make_train_val_writer(write_labelme, "labels/{}", "images/{}"),
    "voc in annots": make_train_val_writer(write_voc, "{}/annots", "{}/images", lists=()),
    "voc with split directories": make_train_val_writer(write_voc, "Annotations/{}", "JPEGImages/{}", lists=()),
    "voc with subdirectories": lambda root: write_voc(root, "Annotations/day1", "JPEGImages/day1"),
    "voc with underscores": write_voc_with_class_lists,
    "voc with only class lists": lambda root: write_voc_with_class_lists(root, ()),
    "voc with lists of paths": write_voc_with_lists_of_paths,
    "voc with wrapped objects": write_voc_with_wrapped_objects,
    "yolo in other letter case": write_yolo_in_other_letter_case,
    "yolo with image lists": write_yolo_with_image_lists,
    "coco": lambda root: write_coco(root, "annotations/instances_{}2017.json", "{}2017"),
    "coco, one images directory": lambda root: write_coco(root, images="images"),
    "coco, images by split": lambda root: write_coco(root, "annotations/{}.json", "images/{}"),
    "roboflow": lambda root: write_coco(root, "{}/_annotations.coco.json", splits=("train", "valid")),
    "voc": write_voc,
    "voc with a year": lambda root: write_voc(root / "VOCdevkit/VOC2007"),
    "voc by split": lambda root: [write_voc(root, split, split, lists=()) for split in ("Train", "valid")],
    "coco, nested": lambda root: write_coco(root / "export"),
    "coco, a file in each split": lambda root: write_coco(root, "{}/result.json", "{}/images"),
    "yolo from roboflow": write_yolo,
    "yolo polygons": lambda root: write_yolo(root, polygons=True),
    "yolo from another machine": lambda root: write_yolo(
        root,
        SPLIT_LAST_LAYOUT,
        "path: /content/set\ntrain: images/train\nval: images\\valid\ntest:\nnames: {1: dog, 0: cat}",
    ),
    "yolo with lists": write_yolo_with_lists,
    "yolo without yaml": write_yolo_without_yaml,
}


@pytest.mark.parametrize("name", ["train", "val"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_split_each_layout_returns_same_labels(tmp_path, layout, name):
    LAYOUTS[layout](tmp_path)
    split = load_split(str(tmp_path), name)
    assert split.classes == ("cat", "dog")
    assert get_labels(split) == LABELS


def test_load_split_each_format_returns_identical_records(tmp_path):
    def load_records(write):
        split = load_split(str(write(tmp_path / write.__name__)), "train")
        return [
            record | {"file_name": record["file_name"].rpartition("/")[2], "image_id": 0} for record in split.records
        ]

    assert load_records(write_coco) == load_records(write_voc) == load_records(write_yolo)
    people = [
        record | {"annotations": [x | {"category_id": 0} for x in record["annotations"]]}
        for record in load_records(write_coco)
    ]
    assert load_records(write_crowdhuman) == people


def test_load_split_registered_name_reads_catalog(tmp_path, request):
    content = make_coco_content()
    for index, label in enumerate(content["annotations"]):
        label["id"] = index
    write_coco(tmp_path, content=content, splits=("train", "valid"))
    for split in ("train", "valid"):
        register_coco_instances(f"pets_{split}", {}, str(tmp_path / f"{split}.json"), str(tmp_path / split))
        request.addfinalizer(lambda name=f"pets_{split}": (DatasetCatalog.remove(name), MetadataCatalog.remove(name)))
    for name, origin in [("train", "pets_train"), ("val", "pets_valid"), ("pets_valid", "pets_valid")]:
        split = load_split("pets_train", name)
        assert split.origin == origin
        assert get_labels(split) == LABELS
        assert split.category_ids == {"cat": 2, "dog": 10}


def test_load_split_registered_name_without_files_raises_user_error():
    assert "coco_2017_val: is registered, but its files cannot be read" in get_load_error("coco_2017_val", "val")


def test_coco_tool_quirks_return_same_labels(tmp_path):
    content = make_coco_content()
    content["categories"] = [
        {"id": 0, "name": "pets", "supercategory": "none"},
        *({"id": str(x["id"]), "name": f"{x['name']} ", "supercategory": "pets"} for x in content["categories"]),
    ]
    for image in content["images"]:
        image.update(file_name=f"C:\\Users\\me\\{image['file_name']}", width="40")
    content["images"][0]["file_name"] = "C:\\Users\\me\\A.JPG"
    content["images"][1]["file_name"] = "C:\\Users\\me\\b e\u0301.jpg"
    content["annotations"][0].update(bbox=[], segmentation=[[4, 6, 20, 6, 20, 30]], iscrowd=False, image_id="0")
    content["annotations"][1].update(bbox=["0", "0", "40", "32"], area=None, image_id=0.0)
    split = load_split(str(write_coco(tmp_path, content=content)), "train")
    assert split.classes == ("cat", "dog")
    assert get_labels(split) == LABELS


TEXT_VARIANTS = {
    "a byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n") + "\r\n",
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n") + "\n\n",
    "trailing space": lambda text: text.replace("\n", " \n") + " ",
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("write", [write_coco, write_voc, write_yolo, write_crowdhuman, write_cvat, write_labelme])
def test_load_split_whitespace_or_bom_returns_same_labels(tmp_path, write, variant):
    expected = get_labels(load_split(str(write(tmp_path)), "train"))
    for file in tmp_path.rglob("*.*"):
        if file.suffix != ".jpg":
            file.write_bytes(TEXT_VARIANTS[variant](file.read_text(encoding="utf-8")).encode())
    assert get_labels(load_split(str(tmp_path), "train")) == expected


def test_load_split_tabs_and_letter_case_return_same_labels(tmp_path):
    yolo, voc = write_yolo(tmp_path / "yolo"), write_voc(tmp_path / "voc")
    label = yolo / "train/labels/a.txt"
    label.with_name("A.TXT").write_text(label.read_text().replace(" ", "\t"))
    label.unlink()
    (yolo / "train/images/a.jpg").rename(yolo / "train/images/a.JPG")
    (yolo / "data.yaml").write_text((yolo / "data.yaml").read_text().replace("names", "Names"))
    label = voc / "Annotations/b é.xml"
    label.write_text(label.read_text().upper())
    (voc / "Annotations/c.xml").write_text('<annotation xmlns="urn:tool"><size/></annotation>')
    assert get_labels(load_split(str(yolo), "train")) == get_labels(load_split(str(voc), "train")) == LABELS


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("7 0.5 0.5 0.1 0.1", 'class 7, but data.yaml names 2 classes. Add it to "names", or fix the label.'),
        ("0 0.5 0.5 0.1 0.1 0.93", "has 6 numbers"),
        ("0 20 16 8 8", "its coordinates are not finite and normalized to [0, 1]"),
        ("0 nan 0.5 0.1 0.1", "its coordinates are not finite"),
        ("0 0,5 0,5 0,1 0,1", "expected space-separated numbers"),
        ("0 0.5 0.5 -0.1 0.1", "its box has a negative width"),
    ],
)
def test_yolo_bad_row_error_names_line(tmp_path, row, cause):
    (write_yolo(tmp_path) / "train/labels/c.txt").write_text(f"\n\n{row}")
    assert f"train/labels/c.txt, line 3: {cause}" in get_load_error(tmp_path, "train")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("train: train/images\nnc: 3\nnames: [a, b]", '"nc" does not match the 2 "names"'),
        ("train: train/images\nnames: {0: a, 2: b}", '"names" must list the classes'),
        ("train: elsewhere/images\nnames: [a, b]", "found no 'elsewhere/images'"),
        ("train: train/images\nnames:\n\t- a", "line 3"),
    ],
)
def test_yolo_bad_config_error_names_file(tmp_path, config, cause):
    message = get_load_error(write_yolo(tmp_path, config=config), "train")
    assert "data.yaml: " in message
    assert cause in message


def test_yolo_same_train_and_val_path_uses_holdout(tmp_path):
    write_yolo(tmp_path, config="train: train/images\nval: train/images\nnames: [cat, dog]")
    train, val = (load_split(str(tmp_path), name) for name in ("train", "val"))
    assert len(train.records) == 2
    assert len(val.records) == 1
    assert val.is_held_out is True


def test_yolo_boolean_and_numeric_names_stay_strings(tmp_path):
    write_yolo(tmp_path, config="train: train/images\nnames: [no, 01]")
    assert load_split(str(tmp_path), "train").classes == ("no", "01")


def test_yolo_nested_aliases_raise_without_expanding(tmp_path):
    layers = "".join(f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]\n" for n in range(1, 30))
    yolo = write_yolo(tmp_path / "yolo", config=f"k0: &k0 a\n{layers}train: train/images\nnames: *k29")
    assert '"names" must list the classes' in get_load_error(yolo, "train")


def test_voc_doctype_raises_without_expanding(tmp_path):
    entities = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 9}">' for n in range(1, 30))
    voc = write_voc(tmp_path / "voc")
    (voc / "Annotations/a.xml").write_text(f'<!DOCTYPE a [<!ENTITY e0 "a">{entities}]><annotation>&e29;</annotation>')
    assert "a.xml: it has a DOCTYPE" in get_load_error(voc, "train")


def test_load_split_two_formats_require_file_path(tmp_path):
    write_voc(write_yolo(tmp_path))
    assert "contains voc labels (train, val) and yolo labels (train, val)" in get_load_error(tmp_path, "train")
    assert get_labels(load_split(str(tmp_path / "data.yaml"), "train")) == LABELS
    assert len(load_split(str(tmp_path / "ImageSets/Main/train.txt"), "val").records) == 3


def test_load_split_windows_files_return_same_labels(tmp_path):
    voc, coco = write_voc(tmp_path / "voc"), write_coco(tmp_path / "coco")
    (voc / "ImageSets/Main/train.txt").write_text("a \r\n\r\nb é\r\nc\r\n\r\n", encoding="utf-8-sig")
    (voc / "ImageSets/Main/train.txt").rename(voc / "ImageSets/Main/Train.TXT")
    content = make_coco_content()
    for image in content["images"]:
        image.update(file_name=f"train\\{image['file_name']}", id=str(image["id"]), width=None)
    (coco / "train.json").write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8-sig")
    assert get_labels(load_split(str(voc), "train")) == get_labels(load_split(str(coco), "train")) == LABELS


@pytest.mark.parametrize("kind", ["json", "flat voc", "annots", "flat yolo", "trainval and test"])
def test_load_split_without_val_split_uses_holdout(tmp_path, kind):
    source = {
        "json": lambda: write_coco(tmp_path, images=".", splits=["labels"]) / "labels.json",
        "flat voc": lambda: write_voc(tmp_path, ".", ".", lists=()),
        "annots": lambda: write_voc(tmp_path, "annots", "images", lists=()),
        "flat yolo": lambda: write_labelimg(tmp_path) or tmp_path / "train",
        "trainval and test": lambda: write_voc(tmp_path, lists=("trainval", "test")),
    }[kind]()
    train, val = (get_labels(load_split(str(source), name)) for name in ("train", "val"))
    assert len(train) == 2
    assert len(val) == 1
    assert train | val == LABELS


def test_load_split_no_source_reads_detectron2_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    assert f"{tmp_path}/coco/annotations/instances_val2017.json: not found" in get_error_message(
        load_split, None, "train"
    )
    LAYOUTS["coco"](tmp_path / "coco")
    assert get_labels(load_split(None, "train")) == LABELS


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"category_id": 7}, 'category_id is not in "categories"'),
        ({"image_id": 7}, 'image_id is not in "images"'),
        ({"bbox": [1, 2, 3]}, "not [x, y, width, height]"),
        ({"bbox": [1, 2, -3, 4]}, "negative width"),
        ({"bbox": [1, 2, float("nan"), 4]}, "not finite"),
    ],
)
def test_coco_bad_entry_error_names_entry(tmp_path, change, cause):
    content = make_coco_content()
    content["annotations"][1].update(change, id=77)
    message = get_load_error(write_coco(tmp_path, content=content), "train")
    assert all(part in message for part in ("train.json", "'id': 77", cause))


def test_load_split_missing_source_raises_user_error(tmp_path):
    assert "no such file or directory" in get_load_error(tmp_path / "absent", "train")


def test_load_split_empty_directory_raises_user_error(tmp_path):
    assert "found no COCO, VOC, YOLO, CrowdHuman, Labelme or CVAT labels" in get_load_error(tmp_path, "train")


def test_coco_truncated_json_error_names_file(tmp_path):
    coco = write_coco(tmp_path / "coco")
    (coco / "val.json").write_text('{"images": [')
    assert "val.json: not valid JSON" in get_load_error(coco, "val")


def test_coco_missing_image_error_names_image(tmp_path):
    coco = write_coco(tmp_path)
    (coco / "train/a.jpg").unlink()
    assert f"{coco}/train/a.jpg: is missing" in get_load_error(coco, "train")


def test_coco_two_train_files_error_names_both(tmp_path):
    coco = write_coco(tmp_path)
    (coco / "train.json").rename(coco / "train2014.json")
    shutil.copy(coco / "train2014.json", coco / "train2017.json")
    assert "'train2014', 'train2017' could each be" in get_load_error(coco, "train")


def test_voc_missing_coordinate_error_names_object(tmp_path):
    voc = write_voc(tmp_path / "voc")
    label = voc / "Annotations/a.xml"
    label.write_text(label.read_text().replace("<ymax>32</ymax>", ""))
    assert "a.xml, object 2: it has no <bndbox/ymax>" in get_load_error(voc, "train")


def test_voc_missing_xml_error_names_list_line(tmp_path):
    voc = write_voc(tmp_path)
    (voc / "Annotations/a.xml").unlink()
    assert "train.txt, line 1: no XML file for 'a'" in get_load_error(voc, "train")


def test_with_classes_matches_by_name(tmp_path):
    split = load_split(str(write_coco(tmp_path)), "val")
    assert get_labels(split.with_classes(["bird", "dog", "cat"])) == LABELS
    assert split.with_classes(["Dog", "CAT"]).category_ids == {"CAT": 2, "Dog": 10}


def test_with_classes_missing_class_raises_user_error(tmp_path):
    split = load_split(str(write_coco(tmp_path)), "val")
    assert "has objects of 'dog'" in get_error_message(split.with_classes, ["cat"])


@pytest.mark.parametrize(
    ("dataset", "name", "counts"),
    [
        ("bccd", "train", (205, 2805, 3)),
        ("bccd", "val", (87, 1138, 3)),
        ("coco_sample", "train", (90, 803, 80)),
        ("coco_sample", "val", (66, 560, 80)),
        ("yolo_sample", "train", (60, 139, 2)),
        ("yolo_sample", "val", (20, 50, 2)),
    ],
)
def test_load_split_real_dataset_returns_expected_counts(dataset, name, counts):
    split = load_split(str(get_shared_data(dataset)), name)
    assert (len(split.records), split.num_boxes, len(split.classes)) == counts
