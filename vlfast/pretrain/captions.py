"""Conceptual Captions' TSV: a caption and its image's URL on each line."""

import re
import zlib
from array import array
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vlfast.data.files.documents import read_lines
from vlfast.errors import InputError

LAYOUT = "Each line must be a caption, a tab and an http(s) URL, saved as UTF-8."
SCHEMES = "http://", "https://"
# As spreadsheets quote. The data set's own quotation marks are followed by a space.
QUOTED = re.compile(r'"(?! )((?:[^"]|"")*)"')


@dataclass(frozen=True)
class Captions:
    texts: list[str]
    image_ids: NDArray[np.int64]  # ViLBERT's: the CRC-32 of the URL
    ambiguous: NDArray[np.bool_]  # another URL has the same id, as about 0.08% of the full set do


def read_captions(path: Path) -> Captions:
    texts: list[str] = []
    ids, hashes = array("q"), array("q")
    for number, line in read_lines(path):
        if not line:
            continue
        try:
            caption, url, *_ = map(_unquoted, [*line.decode().split("\t"), ""])
        except UnicodeDecodeError:
            raise InputError(f"{path}, line {number} is not UTF-8. {LAYOUT}") from None
        if not texts and url.lower() in ("url", "image_url", "caption"):  # a header
            continue
        if not url.lower().startswith(SCHEMES):
            caption, url = url, caption  # the order of the 12M set
        if not (caption and url.lower().startswith(SCHEMES)):
            raise InputError(f"{path}, line {number} is {line.decode()[:80]!r}. {LAYOUT}")
        texts.append(caption)
        ids.append(zlib.crc32(url.encode()))
        hashes.append(hash(url))
    if not texts:
        raise InputError(f"{path} has no captions. {LAYOUT}")

    image_ids, urls = np.asarray(ids), np.asarray(hashes)
    order = image_ids.argsort()
    clashes = (np.diff(image_ids[order]) == 0) & (np.diff(urls[order]) != 0)
    return Captions(texts, image_ids, np.isin(image_ids, image_ids[order[1:][clashes]]))


def _unquoted(field: str) -> str:
    field = field.strip()
    quoted = field.startswith('"') and QUOTED.fullmatch(field)
    return quoted[1].replace('""', '"') if quoted else field
