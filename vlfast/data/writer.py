"""Writes a split in a hidden folder, and gives that its name once it is complete.

A conversion that stops leaves its finished shards there, for the same conversion to keep.
"""

import functools
import hashlib
import io
import os
import re
import shutil
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from vlfast.console import progress, say
from vlfast.data import tar
from vlfast.data.journal import Job, Partial, PerSample, Receipt, digests
from vlfast.data.manifest import (
    FORMAT_VERSION,
    INDEX,
    MANIFEST,
    Manifest,
    Member,
    Shard,
    shard_name,
)
from vlfast.data.tokenizer import Tokenizer
from vlfast.data.verify import file_problem
from vlfast.errors import InputError

SHARD_BYTES = 256 << 20  # a shard ends with the sample that takes it past this
BLOCK_BYTES = 4 << 20


class _HashedFile:
    """Hashes and writes blocks on a second thread, while the caller makes the next."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._hash = hashlib.sha256()
        self._thread = ThreadPoolExecutor(1)
        self._storing: Future[None] | None = None
        self._block: list[bytes] = []
        self._size = self._stored = 0

    def tell(self) -> int:
        return self._size

    def write(self, *parts: bytes) -> None:
        self._block += parts
        self._size += sum(map(len, parts))
        if self._size - self._stored >= BLOCK_BYTES:
            self._hand_over()

    def finish(self) -> str:
        """Syncs to disk, and returns the SHA-256."""
        self._hand_over().result()
        os.fsync(self._file.fileno())
        self.close()
        return self._hash.hexdigest()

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
        self._hash.update(block)
        self._file.write(block)
        self._file.flush()


@functools.lru_cache(maxsize=8192)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    return header.getvalue()


def _write_member(file: _HashedFile, name: str, *parts: bytes) -> int:
    """Returns the offset of the content in the shard."""
    start, size = file.tell() + tar.BLOCK, sum(map(len, parts))
    file.write(tar.header(name, size), *parts, tar.padding(size))
    return start


class SplitWriter:
    """Call `resume` if that is possible, `add` for each sample that is left, then `finish`."""

    def __init__(self, partial: Partial, inputs: Job | None) -> None:
        self._partial, self._folder = partial, partial.split
        self._inputs = inputs
        self._begun = self._resumable = False
        self._file: _HashedFile | None = None
        self._shards: list[Shard] = []
        self._members: dict[str, Member] | None = None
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
        job = None
        if self._inputs is not None:
            job = self._inputs | digests(derived | {"format": (FORMAT_VERSION, SHARD_BYTES)})
        self._begun, self._resumable = True, job is not None
        before, receipts = self._partial.read()
        if job is not None and job == before:
            self._partial.keep([job, *self._adopt(receipts)])
            return self._finished_samples() + self._shard_samples
        if receipts:
            changed = sorted({name for name, _ in before.items() ^ (job or {}).items()})
            say(
                f"Starting over, as the shards in {self._partial.folder} come from other inputs "
                f"or settings. Changed: {', '.join(changed).replace('_', ' ')}."
            )
        if self._partial.folder.exists():
            shutil.rmtree(self._partial.folder)
        self._folder.mkdir(parents=True)
        if job is not None:
            self._partial.append(job)
        return 0

    def rows(self, member: str) -> NDArray[np.int64]:
        """How many rows of `member` each sample has, kept ones too."""
        return np.array(self._spans[member][1::2], np.int64)

    def add(self, key: str, record: Any, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Stores `record` as KEY.json, and each array as KEY.NAME.npy."""
        if not self._begun:
            raise RuntimeError("the writer was given inputs, so `resume` comes first")
        members = {name: Member(a.dtype.str, a.shape[1:]) for name, a in arrays.items()}
        if self._members is None:
            self._members = members
        elif members != self._members:
            raise ValueError(f"sample {key} has {members}, but earlier ones have {self._members}")
        self._between_samples = False
        file = self._file or self._open_shard()

        text = msgspec.json.encode(record)
        self._spans["json"].extend((_write_member(file, f"{key}.json", text), len(text)))
        for name, values in arrays.items():
            header = _npy_header(members[name].dtype, values.shape)
            start = _write_member(file, f"{key}.{name}.npy", header, values.tobytes())
            self._spans[name].extend((start + len(header), len(values)))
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
        if not (self._folder.exists() and self._partial.read()[1]):
            shutil.rmtree(self._partial.folder, ignore_errors=True)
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
                if file_problem(path, shard.sha256, shard.size):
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
            return file.finish()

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
        shard = Shard(self._shard_samples, file.tell(), file.finish())
        self._file, self._shard_samples = None, 0
        if self._resumable:
            spans = {n: s[-2 * shard.samples :].tobytes() for n, s in self._spans.items()}
            origins = self._origins_digest(shard)
            self._partial.append(Receipt(shard, self._members or {}, spans, origins, ended))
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
    folder, old, partial = data_dir / name, data_dir / f".{name}.old", Partial(data_dir, name)
    data_dir.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(data_dir / f".{name}.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is writing {folder}. Wait for it to end.") from None
    with lock:
        if old.exists() and not folder.exists():  # killed between the two renames below
            old.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
        if not partial.split.exists():  # killed after them
            shutil.rmtree(partial.folder, ignore_errors=True)
        _check_replaceable(folder, overwrite)
        # The files are noted before they are read, so that the next run sees any edit since.
        writer = SplitWriter(partial, None if inputs is None else digests(inputs))
        try:
            (partial.split / MANIFEST).unlink(missing_ok=True)
            if inputs is None:
                writer.resume()
            yield writer
            if not (partial.split / MANIFEST).exists():
                raise RuntimeError("the writer was never finished")
            if folder.exists():
                folder.rename(old)
            partial.split.rename(folder)
            shutil.rmtree(old, ignore_errors=True)
        except OSError as error:
            raise InputError(f"Sharding stopped, and {folder} is unchanged: {error}") from error
        finally:
            writer.close()


def _check_replaceable(folder: Path, overwrite: bool) -> None:
    if folder.is_symlink() or folder.is_file():
        raise InputError(f"{folder} is a link or a file. Choose another --out or --split.")
    names = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    for name in names:
        if name not in (MANIFEST, INDEX) and not re.fullmatch(r"shard-\d{6}\.tar", name):
            raise InputError(
                f"{folder} holds {name}, which is not part of a split and would be lost. "
                "Move it, or choose another --out or --split."
            )
    if names and not overwrite:
        raise InputError(f"{folder} already holds a split. Pass --overwrite to replace it.")
