import cv2
import numpy as np
from PIL import Image, TiffImagePlugin

from align_det.commands.predict import read_frames
from align_det.data.image_io import ImageReader, is_multipage


def read_first_pixels(file, white_level="auto"):
    return [page[0, 0].tolist() for page in ImageReader(white_level).read_pages(file)]


def test_read_pages_16_bit_color_applies_white_level(tmp_path):
    pages = [np.full((8, 8, 3), bgr, np.uint16) for bgr in [(0, 0, 4095), (819, 0, 0)]]
    cv2.imwritemulti(str(tmp_path / "scan.tif"), pages)
    assert read_first_pixels(tmp_path / "scan.tif", 4095) == [[255, 0, 0], [0, 0, 51]]


def test_read_pages_tiff_thumbnails_are_skipped(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "scan.tif", new=True) as stream:
        for gray, subfile_type in [(10, 0), (20, 1), (30, 2)]:
            Image.new("L", (8, 8), gray).save(stream, "TIFF", tiffinfo={254: subfile_type})
            stream.newFrame()
    assert read_first_pixels(tmp_path / "scan.tif") == [[10] * 3, [30] * 3]


def test_is_multipage_mpo_returns_false(tmp_path):
    photo = Image.new("RGB", (8, 8))
    photo.save(tmp_path / "photo.jpg", "MPO", save_all=True, append_images=[photo])
    assert not is_multipage(tmp_path / "photo.jpg")


def test_read_frames_corrupt_page_yields_earlier_pages_and_reports_error(tmp_path):
    page, file, errors = Image.new("RGB", (64, 64)), tmp_path / "scan.tif", []
    page.save(file, save_all=True, append_images=[page, page])
    file.write_bytes(file.read_bytes()[:-2000])
    assert [frame.frame_index for frame in read_frames([file], ImageReader(), errors.append)] == [0, 1]
    assert "scan.tif, from page 3 on: cannot be read" in str(*errors)
