"""Text files as people save them: in any usual encoding and line ending, and perhaps packed."""

import bz2
import gzip
import io
import lzma
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from pcode.errors import InputError, require

PACKED_SUFFIXES = (".gz", ".bz2", ".xz")
STREAMED_BYTES = 2**28  # a larger file was written by a program, and is taken to be UTF-8
# By whether there are zero bytes. Offered all at once, a short file in UTF-8 is sometimes taken for UTF-16.
_ENCODINGS = {False: ["utf_8", "cp1252", "latin_1"], True: ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]}
_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


def read_text(path: Path, most_bytes: int | None = None) -> str:
    with open_bytes(path) as file:  # a pipe has no size to ask for beforehand
        raw = file.read(-1 if most_bytes is None else most_bytes + 1)
    if most_bytes is not None and len(raw) > most_bytes:
        raise InputError(f"{path} is larger than {most_bytes:,} bytes, which is the limit for such a file.")
    readings = from_bytes(raw, cp_isolation=_ENCODINGS[b"\0" in raw], threshold=math.inf, preemptive_behaviour=False)
    # The library ranks by how much a reading looks like prose, and so turns a list of arrows such as → into â†’.
    decoded = min(readings, key=lambda reading: "utf_8" not in reading.could_be_from_charset, default=None)
    require(decoded is not None and "\0" not in str(decoded), f"{path} is not a text file. Save it as UTF-8.")
    return str(decoded).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The unpacked content. Packing is told by content, since browsers unpack a download and keep its name."""
    try:
        with path.open("rb") as file:
            start = file.peek(8)
            unpack = next((opener for mark, opener in _OPENERS.items() if start.startswith(mark)), None)
            yield unpack(file) if unpack else file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged ({error})"
        raise InputError(f"Cannot read {path}: {cause}.") from None


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """For files that may be too large to hold at once."""
    with open_bytes(path) as file:
        if isinstance(file, io.BufferedReader) and path.stat().st_size <= STREAMED_BYTES:
            yield io.TextIOWrapper(io.BytesIO(read_text(path).encode()), encoding="utf-8")
        else:
            yield io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace")


def suffix_of(path: Path) -> str:
    """In lower case, and without that of any packing."""
    return (path.with_suffix("") if path.suffix.lower() in PACKED_SUFFIXES else path).suffix.lower()
