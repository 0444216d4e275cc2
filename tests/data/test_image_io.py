"""Test the decoding of bit depth, transparency and EXIF orientation."""

import json

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from align_det.data import load_split
from align_det.data.image_io import ImageReader, read_record
from tests.data.writers import make_coco_content
from tests.helpers import get_error_message


def write_split(root, images, suffix, split="train", sizes=None):
    """Write a COCO split of up to three images. Each of `images` is a function that writes a file."""
    (root / split).mkdir(parents=True, exist_ok=True)
    content = make_coco_content() | {"annotations": [{"image_id": 0, "category_id": 2, "bbox": [1, 1, 9, 9]}]}
    content["images"] = content["images"][: len(images)]
    for entry, write, size in zip(content["images"], images, sizes or [(40, 32)] * 3, strict=False):
        entry.update(file_name=f"{entry['id']}.{suffix}", width=size[0], height=size[1])
        write(root / split / entry["file_name"])
    (root / f"{split}.json").write_text(json.dumps(content))
    if not (root / "val.json").exists():
        (root / "val.json").write_text('{"images": []}')
    return str(root)


def make_constant_writer(value, dtype, channels=(), outlier=None):
    values = np.full((32, 40, *channels), value, dtype)
    values[0, 0] = value if outlier is None else outlier
    return lambda file: cv2.imwrite(str(file), values)


def read_sample_pixels(data, split="train"):
    return [read_record(record)[5, 5].tolist() for record in load_split(data, split).records]


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("channels", [(), (3,)])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_load_split_high_bit_depth_uses_one_white_level(tmp_path, bits, channels, suffix):
    white = 2**bits - 1
    data = write_split(
        tmp_path, [make_constant_writer(round(white * x), np.uint16, channels) for x in (0.8, 0.04)], suffix
    )
    assert load_split(data, "train").image_reader.white_level == white
    assert read_sample_pixels(data) == [[204] * 3, [10] * 3]


def test_white_level_with_outliers_ignores_them(tmp_path):
    floats = write_split(
        tmp_path / "a",
        [make_constant_writer(0.8, np.float32, outlier=1.01), make_constant_writer(0.4, np.float32, outlier=300)],
        "tiff",
    )
    assert read_sample_pixels(floats) == [[204] * 3, [102] * 3]
    assert read_sample_pixels(
        write_split(tmp_path / "b", [make_constant_writer(3276, np.uint16, outlier=65535)], "png")
    ) == [[204] * 3]


def test_read_file_16_bit_color_preserves_channels(tmp_path):
    make_constant_writer([0, 819, 4095], np.uint16, (3,))(tmp_path / "a.png")  # OpenCV writes BGR
    assert ImageReader().read_file(tmp_path / "a.png")[0, 0].tolist() == [255, 51, 0]


def test_read_file_legacy_white_level_uses_full_range(tmp_path):
    make_constant_writer(4095, np.uint16)(tmp_path / "a.png")
    assert ImageReader("legacy").read_file(tmp_path / "a.png").max() == 16


def test_read_file_legacy_white_level_drops_alpha(tmp_path):
    Image.new("RGBA", (4, 4), (9, 9, 9, 128)).save(tmp_path / "b.png")
    assert ImageReader("legacy").read_file(tmp_path / "b.png").max() == 9


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("grays", [[0], [255], [0, 255]])
def test_read_file_transparent_background_keeps_contrast(tmp_path, mode, grays):
    image = Image.new("RGBA", (12, 4), (grays[0],) * 3 + (0,))
    for index, gray in enumerate(grays):
        image.paste((gray, gray, gray, 255), (4 * index, 0, 4 * index + 4, 4))
    image.convert(mode).save(tmp_path / "a.png")
    *shapes, background = ImageReader().read_file(tmp_path / "a.png")[0, 1::4, 0].astype(int)
    assert all(abs(shape - background) > 100 for shape in shapes[: len(grays)])


def make_exif_writer(orientation):
    """Return a writer of a 40x32 image with a white top-left corner and the EXIF `orientation`."""
    image, exif = Image.new("RGB", (40, 32)), Image.Exif()
    image.paste((255, 255, 255), (0, 0, 16, 16))
    exif[ExifTags.Base.Orientation] = orientation
    return lambda file: image.save(file, exif=exif)


@pytest.mark.parametrize(("size", "corner"), [((40, 32), 255), ((32, 40), 0)])
def test_exif_180_degrees_follows_dataset_convention(tmp_path, size, corner):
    write_split(tmp_path, [make_exif_writer(3)], "jpg", "val")
    data = write_split(tmp_path, [make_exif_writer(6), make_exif_writer(3)], "jpg", sizes=[size, (40, 32)])
    assert read_sample_pixels(data) + read_sample_pixels(data, "val") == [[corner] * 3] * 3


def test_exif_180_degrees_with_mixed_conventions_raises_user_error(tmp_path):
    sizes = [(40, 32), (32, 40), (40, 32)]
    assert read_sample_pixels(
        write_split(tmp_path, [make_exif_writer(6), make_exif_writer(6)], "jpg", sizes=sizes)
    ) == [[255] * 3, [0] * 3]
    data = write_split(tmp_path, [make_exif_writer(6), make_exif_writer(6), make_exif_writer(3)], "jpg", sizes=sizes)
    assert "2.jpg: has an EXIF orientation, which the labels apply in" in get_error_message(load_split, data, "train")
