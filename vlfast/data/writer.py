"""Writes a split in a hidden folder, and gives that its name once it is complete.

A conversion that stops leaves its finished shards there, for the same conversion to keep.
"""

import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from vlfast.console import progress, say
from vlfast.data import tar
from vlfast.data.checksums import Checksums
from vlfast.data.index import CHECKSUMS
from vlfast.data.journal import LAYOUT, Job, PerSample, Receipt, digests
from vlfast.data.manifest import (
    FORMAT_VERSION,
    INDEX,
    MANIFEST,
    Manifest,
    Member,
    Shard,
    shard_name,
)
from vlfast.data.partial import Partial
from vlfast.data.samples import Layout, Sample, encode
from vlfast.data.text.tokenizer import Tokenizer
from vlfast.data.verify import check_shard
from vlfast.errors import InputError

SHARD_BYTES = 256 << 20  # a shard ends with the sample that takes it past this
BLOCK_BYTES = 4 << 20
TAR_VERSION = 1  # rises when the same inputs give other tars, so that none is kept from before


class _HashedFile:
    """Hashes and writes blocks on a second thread, while the caller makes the next."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._checksums = Checksums()
        self._thread = ThreadPoolExecutor(1)
        self._storing: Future[None] | None = None
        self._block: list[bytes] = []
        self._size = self._stored = 0

    def tell(self) -> int:
        return self._size

    def write(self, content: bytes) -> None:
        self._block.append(content)
        self._size += len(content)
        if self._size - self._stored >= BLOCK_BYTES:
            self._hand_over()

    def finish(self) -> Checksums:
        """Syncs to disk."""
        self._hand_over().result()
        os.fsync(self._file.fileno())
        self.close()
        return self._checksums

    def close(self) -> None:
        self._thread.shutdown()
        with suppress(OSError):  # only what failed to be written is still buffered
            self._file.close()

    def _hand_over(self) -> Future[None]:
        if self._storing:
            self._storing.result()
        self._storing = self._thread.submit(self._store, b"".join(self._block))
        self._block, self._stored = [], self._size
        return self._storing

    def _store(self, block: bytes) -> None:
        self._checksums.update(block)
        self._file.write(block)
        self._file.flush()
        if hasattr(os, "posix_fadvise"):  # starts writing to disk, so that `finish` waits little
            start = self._file.tell() - len(block)
            os.posix_fadvise(self._file.fileno(), start, len(block), os.POSIX_FADV_DONTNEED)


class SplitWriter:
    """Call `resume` if that is possible, `add` or `append` each remaining sample, then `finish`."""

    def __init__(self, partial: Partial, inputs: Job | None) -> None:
        self._partial, self._folder, self._journal = partial, partial.split, partial.journal
        self._inputs = inputs
        self._begun = self._resumable = False
        self._file: _HashedFile | None = None
        self._shards: list[Shard] = []
        self._pages: list[NDArray[np.uint32]] = []  # each finished shard's checksums
        self._members: dict[str, Member] | None = None
        self._layout: Layout | None = None  # the last sample's
        self._shard_samples = 0
        self._origins: PerSample | None = None
        self._between_samples = False  # whether the open shard is whole so far
        self._spans: dict[str, array[int]] = defaultdict(lambda: array("q"))

    def resume(self, **derived: Any) -> int:
        """How many samples an earlier run of the same conversion left in finished shards.

        `derived` names whatever else decides the shards, and the inputs' files do not show. Shards
        of any other conversion are deleted, so call this after the checks that a typo would fail.

        One value may be `PerSample`. Such samples are slow to make, so a stop between two of them
        keeps those of the unfinished shard too.
        """
        for name, value in list(derived.items()):
            if isinstance(value, PerSample):
                self._origins = derived.pop(name)
        job = (self._inputs or {}) | digests(derived | {LAYOUT: (TAR_VERSION, SHARD_BYTES)})
        self._begun, self._resumable = True, self._inputs is not None
        before, receipts = self._journal.read()
        if self._resumable and job == before:
            self._journal.keep([job, *self._adopt(receipts)])
            return self._finished_samples() + self._shard_samples
        if receipts:
            changed = sorted({name for name, _ in before.items() ^ job.items()})
            say(
                f"Starting over, as the shards in {self._partial.folder} come from other inputs "
                f"or settings. Changed: {', '.join(changed).replace('_', ' ')}."
            )
        self._partial.begin(job)
        return 0

    def rows(self, member: str) -> NDArray[np.int64]:
        """How many rows of `member` each sample has, kept ones too."""
        return np.array(self._spans[member][1::2], np.int64)

    def add(self, key: str, record: Any, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.append(encode(key, record, arrays))

    def append(self, sample: Sample) -> None:
        if not self._begun:
            raise RuntimeError("the writer was given inputs, so `resume` comes first")
        if sample.layout != self._layout:
            members = {name: Member(dtype, shape) for name, dtype, shape in sample.layout}
            if self._members not in (None, members):
                raise ValueError(
                    f"sample {sample.key} has {members}, but earlier ones have {self._members}"
                )
            self._members, self._layout = members, sample.layout
        self._between_samples = False
        file = self._file or self._open_shard()
        start = file.tell()
        for name, offset, rows in sample.spans:
            self._spans[name].extend((start + offset, rows))
        file.write(sample.content)
        self._shard_samples += 1
        self._between_samples = True
        if file.tell() >= SHARD_BYTES:
            self._close_shard()

    def finish(
        self,
        method: str,
        items: Mapping[str, Mapping[str, NDArray[Any]]],
        tokenizer: Tokenizer,
        feature_source: str | None,
        details: dict[str, Any],
    ) -> Manifest:
        self._close_shard()
        index = {
            f"spans/{name}": np.asarray(spans).reshape(-1, 2) for name, spans in self._spans.items()
        }
        index[CHECKSUMS] = np.concatenate([np.empty(0, np.uint32), *self._pages])
        for table, columns in items.items():
            for name, column in columns.items():
                index[f"items/{table}/{name}"] = np.ascontiguousarray(column)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            method=method,
            samples=self._finished_samples(),
            items={table: len(columns["sample"]) for table, columns in items.items()},
            tokenizer=tokenizer.name,
            vocabulary_hash=tokenizer.vocabulary_hash,
            tokenizer_rules=tokenizer.rules,
            feature_source=feature_source,
            details=details,
            members=self._members or {},
            index_sha256=self._save(INDEX, safetensors.numpy.save(index)),
            shards=tuple(self._shards),
        )
        self._save(MANIFEST, manifest.to_json())
        return manifest

    def close(self) -> None:
        """Deletes what no later run could keep."""
        samples = self._finished_samples()
        if self._file is not None and self._origins and self._resumable and self._between_samples:
            with suppress(OSError):
                samples += self._store_shard(self._file, ended=False).samples
        if self._file is not None:
            self._file.close()
            (self._folder / shard_name(len(self._shards))).unlink(missing_ok=True)
        if not (self._folder.exists() and self._journal.read()[1]):
            with suppress(OSError):
                self._partial.delete()
        elif samples:
            kept = (
                f"{samples:,} samples"
                if self._origins
                else f"{len(self._shards):,} finished shards"
            )
            say(f"{kept} stay in {self._partial.folder}. Repeat the command to go on from them.")

    def _adopt(self, receipts: list[Receipt]) -> list[Receipt]:
        """Takes over the finished shards, up to the first that is no longer as it was written."""
        if not receipts:
            return []
        with progress("Checking finished shards", len(receipts), "shards") as advance:
            for number, receipt in enumerate(receipts):
                shard, path = receipt.shard, self._folder / shard_name(number)
                if isinstance(found := check_shard(path, shard), str):
                    say(f"{path} is missing or damaged. It and later shards are made again.")
                    break
                if receipt.origins != self._origins_digest(shard):
                    say(
                        f"The files behind {path} have changed. It and later shards are made again."
                    )
                    break
                self._members = receipt.members
                for name, spans in receipt.spans.items():
                    self._spans[name].frombytes(spans)
                if receipt.ended:
                    self._shards.append(shard)
                    self._pages.append(found.pages)
                else:
                    self._open_shard(path.read_bytes())
                    self._shard_samples, self._between_samples = shard.samples, True
                advance()
        more = f" and {self._shard_samples:,} samples" if self._shard_samples else ""
        say(f"Resuming after {len(self._shards):,} finished shards{more}.")
        return receipts[: len(self._shards)]

    def _finished_samples(self) -> int:
        return sum(shard.samples for shard in self._shards)

    def _origins_digest(self, shard: Shard) -> str | None:
        """Of the shard that follows the finished ones."""
        if self._origins is None:
            return None
        return self._origins.digest(self._finished_samples(), shard.samples)

    def _save(self, name: str, content: bytes) -> str:
        with closing(_HashedFile(self._folder / name)) as file:
            file.write(content)
            return file.finish().sha256

    def _open_shard(self, begun: bytes = b"") -> _HashedFile:
        self._file = _HashedFile(self._folder / shard_name(len(self._shards)))
        self._file.write(begun)
        return self._file

    def _close_shard(self) -> None:
        if self._file is not None:
            self._between_samples = False
            self._file.write(tar.ending(self._file.tell()))
            self._shards.append(self._store_shard(self._file, ended=True))

    def _store_shard(self, file: _HashedFile, ended: bool) -> Shard:
        checksums = file.finish()
        shard = Shard(self._shard_samples, file.tell(), checksums.sha256)
        self._pages.append(checksums.pages)
        self._file, self._shard_samples = None, 0
        if self._resumable:
            spans = {n: s[-2 * shard.samples :].tobytes() for n, s in self._spans.items()}
            origins = self._origins_digest(shard)
            self._journal.append(Receipt(shard, self._members or {}, spans, origins, ended))
        return shard


@contextmanager
def write_split(
    data_dir: Path, name: str, overwrite: bool = False, inputs: Mapping[str, Any] | None = None
) -> Iterator[SplitWriter]:
    """The split appears, or replaces the old one, only when the block ends without an error.

    `inputs` makes it resumable. They are the paths and settings that the block will read, by name.
    """
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise InputError(f"{name!r} cannot name a split. Use a plain word such as train or val.")
    partial = Partial(data_dir, name)
    data_dir.mkdir(parents=True, exist_ok=True)
    with partial.claimed():
        partial.require_replaceable(overwrite)
        # The files are noted before they are read, so that the next run sees any edit since.
        writer = SplitWriter(partial, None if inputs is None else digests(inputs))
        try:
            (partial.split / MANIFEST).unlink(missing_ok=True)
            if inputs is None:
                writer.resume()
            yield writer
            if not (partial.split / MANIFEST).exists():
                raise RuntimeError("the writer was never finished")
            partial.require_replaceable(overwrite)  # again, since hours may have passed
            partial.publish()
        except OSError as error:
            raise InputError(
                f"Sharding stopped, and {partial.target} is unchanged: {error}"
            ) from error
        finally:
            writer.close()
