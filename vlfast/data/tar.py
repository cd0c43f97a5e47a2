"""The bytes around a tar's members, exactly as `webdataset.TarWriter` writes them with `mtime=0`.

That writer builds each header afresh, which is a third of the time of sharding small samples.
"""

import functools
import tarfile

BLOCK = tarfile.BLOCKSIZE  # the size of a header, and the multiple that content is padded to
NAME, CHECKSUM = 100, slice(148, 154)  # the first field's length, and the place of six octal digits


def header(name: str, size: int) -> bytes:
    """Only the name and the checksum differ between members of one size."""
    text = name.encode("ascii")
    if len(text) > NAME:
        raise ValueError(f"the member {name} has a name of over {NAME} characters")
    before, checksum, after = _unnamed(size)
    return b"%s%s%06o%s" % (text.ljust(NAME, b"\0"), before, checksum + sum(text), after)


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK)


def ending(length: int) -> bytes:
    """What follows the last member of a tar that has `length` bytes so far."""
    return bytes(2 * BLOCK + -(length + 2 * BLOCK) % tarfile.RECORDSIZE)


@functools.lru_cache(maxsize=1 << 15)
def _unnamed(size: int) -> tuple[bytes, int, bytes]:
    member = tarfile.TarInfo()
    member.size, member.mode, member.uname, member.gname = size, 0o444, "bigdata", "bigdata"
    block = member.tobuf(tarfile.USTAR_FORMAT)
    return block[NAME : CHECKSUM.start], int(block[CHECKSUM], 8), block[CHECKSUM.stop :]
