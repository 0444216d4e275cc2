"""Decode videos to RGB frames with OpenCV, and encode browser-compatible H.264 with PyAV."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np

from align_det.data.image_io import ImageReadError
from align_det.utils.file_io import temporary_path

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
_X264_OPTIONS = {"crf": "21", "preset": "veryfast"}
_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's tags for its RGB-to-YUV conversion. Untagged, a player guesses from the size

os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # `ImageReadError` reports failures, with the file name


@dataclass(frozen=True)
class Frame:
    """One decoded image, page or video frame of the file `source`."""

    source: Path
    pixels: np.ndarray
    frame_index: int | None = None  # zero-based, in a video or a multi-page file
    fps: float | None = None  # None unless `source` is a video


class VideoReader:
    def __init__(self, file: Path) -> None:
        # FFmpeg cannot mistake an absolute path for a URL.
        self.file, self.capture = file, cv2.VideoCapture(str(file.absolute()), cv2.CAP_FFMPEG)
        self.num_frames = max(0, int(self.capture.get(cv2.CAP_PROP_FRAME_COUNT)))  # the header's estimate
        self.fps = self.capture.get(cv2.CAP_PROP_FPS) or 25.0

    def iter_frames(self) -> Iterator[np.ndarray]:
        """Yield the oriented frames, once. Then raise `ImageReadError` if the file is unreadable or truncated."""
        num_read = 0
        has_frame, frame = self.capture.read()
        while has_frame:
            num_read += 1
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            has_frame, frame = self.capture.read()
        self.capture.release()
        if not num_read:
            raise ImageReadError(self.file, "cannot be read as a video." if self.file.exists() else "is missing.")
        if num_read < 0.9 * self.num_frames - 2:
            raise ImageReadError(self.file, f"ends after {num_read} of its {self.num_frames} frames, which were used.")


class VideoWriter:
    """Write an MP4 file atomically, on `close`. A `FileWriteError` removes the partial file and ends the writer's use.

    Args:
        file: the output path.
        size: the frames' (width, height). An odd side is padded by a pixel, as 4:2:0 chroma subsampling requires.
        rate: frames per second.
    """

    def __init__(self, file: Path, size: tuple[int, int], rate: float) -> None:
        import av  # slow to import, and only videos need it

        self.file, self._av, self._cleanup = file, av, ExitStack()
        self._temp_file = self._cleanup.enter_context(temporary_path(file))
        with self._discard_on_error():
            # faststart moves the index to the front, so that a browser can play the file while it downloads.
            self._container = av.open(str(self._temp_file.absolute()), "w", "mp4", {"movflags": "+faststart"})
            self._cleanup.callback(self._close_quietly)
            self._stream = self._container.add_stream("libx264", Fraction(rate).limit_denominator(1001), _X264_OPTIONS)
            codec = self._stream.codec_context
            codec.width, codec.height = (side + side % 2 for side in size)
            codec.pix_fmt, codec.colorspace, codec.color_range = "yuv420p", _BT601, _LIMITED_RANGE

    def write(self, pixels: np.ndarray) -> None:
        """Encode an (H, W, 3) RGB frame."""
        padded = cv2.copyMakeBorder(pixels, 0, pixels.shape[0] % 2, 0, pixels.shape[1] % 2, cv2.BORDER_REPLICATE)
        with self._discard_on_error():
            self._container.mux(self._stream.encode(self._av.VideoFrame.from_ndarray(padded, "rgb24")))  # type: ignore[arg-type]

    def close(self) -> None:
        with self._discard_on_error():
            self._container.mux(self._stream.encode())  # flushes the encoder
            self._container.close()
            self._temp_file.replace(self.file)
        self._cleanup.close()

    def discard(self) -> None:
        self._cleanup.close()

    def _close_quietly(self) -> None:
        with suppress(self._av.FFmpegError):
            self._container.close()

    @contextmanager
    def _discard_on_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, self._av.FFmpegError) as error:
            with self._cleanup:  # `temporary_path` converts the OSError to a FileWriteError
                raise OSError(getattr(error, "strerror", None) or f"FFmpeg: {error}") from None
