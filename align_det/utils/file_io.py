"""Atomic file writes, unique file names, and directory traversal that follows symlinks."""

import io
import os
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image

from align_det.errors import UserError

_MAX_STEM_BYTES = 200  # leaves space for a suffix within the 255 bytes that file systems allow
_IMAGE_SAVE_OPTIONS: dict[str, Any] = {
    ".jpg": {"format": "JPEG", "quality": 90},
    ".png": {"format": "PNG", "compress_level": 3},
}
_RUN_FILES = {"config.yaml", "log.txt"}  # identify a run directory

# Annotations can contain any path. These return False for one that is too long, where Path's methods raise.
is_file, exists = os.path.isfile, os.path.exists


class FileWriteError(UserError):
    pass


@contextmanager
def temporary_path(file: Path, suffix: str = "") -> Iterator[Path]:
    """Yield a unique hidden path next to `file`, and delete it on exit. An OSError becomes a FileWriteError."""
    path = file.with_name(f".{_truncate_stem(file.name)}.{secrets.token_hex(4)}.partial{suffix}")
    try:
        yield path
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps the OSError
        if not isinstance(cause, OSError):
            raise
        reason = cause.strerror or cause
        raise FileWriteError(f"{file}: cannot be written ({reason}). What was saved before is intact.") from None
    finally:
        if os.path.lexists(path):
            path.unlink()


@contextmanager
def atomic_write(file: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces `file` only if the block succeeds. With `durable`, fsync it first."""
    with temporary_path(file) as path:
        with path.open("wb") as stream:
            yield stream
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
        path.replace(file)


def write_text(file: Path, text: str) -> None:
    with atomic_write(file) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def write_image(file: Path, image: Image.Image) -> None:
    # Given a real file, Pillow writes to its descriptor directly, and does not detect a short write on a full disk.
    encoded = io.BytesIO()
    image.save(encoded, **_IMAGE_SAVE_OPTIONS[file.suffix])
    with atomic_write(file, durable=False) as stream:
        stream.write(encoded.getbuffer())


class UniqueNameGenerator:
    """Generates file stems that are unique on case-insensitive file systems too."""

    def __init__(self) -> None:
        self.used_names: set[str] = set()
        self.num_duplicates = Counter[str]()

    def generate(self, stem: str) -> str:
        """Return `stem` on its first use, and then STEM-2, STEM-3 and so on."""
        name = stem = _truncate_stem(stem)
        while name.casefold() in self.used_names:
            self.num_duplicates[stem] += 1
            name = f"{stem}-{self.num_duplicates[stem] + 1}"
        self.used_names.add(name.casefold())
        return name


def walk_directory(root: Path, on_error: Callable[[OSError], None] | None = None) -> Iterator[tuple[str, list[str]]]:
    """Yield (directory, file names) once for `root` and each directory below it, following symlinks.

    Hidden entries, run directories and symlinks to an ancestor of `root` are skipped.
    """
    visited = set(map(str, Path(os.path.realpath(root)).parents))
    queue = [str(root)]
    for start in queue:  # symlinks come last, so that a directory with two paths is listed under its real one
        for parent, directories, names in os.walk(start, onerror=on_error):
            real_path = os.path.realpath(parent)
            if real_path in visited or (parent != queue[0] and _RUN_FILES.issubset(names)):
                directories.clear()
                continue
            visited.add(real_path)
            directories[:] = sorted(name for name in directories if name[0] != "." and name != "__MACOSX")
            queue += [str(Path(parent, name)) for name in directories if Path(parent, name).is_symlink()]
            yield parent, [name for name in names if name[0] != "."]


def list_files(root: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the sorted files below `root` whose lowercase names end in one of `suffixes`."""
    endings = tuple(suffixes)
    files = [Path(parent, x) for parent, names in walk_directory(root) for x in names if x.lower().endswith(endings)]
    return sorted(files, key=str)


def _truncate_stem(stem: str) -> str:
    while len(os.fsencode(stem)) > _MAX_STEM_BYTES:
        stem = stem[:-1]
    return stem
