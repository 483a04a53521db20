"""Queues of data frames and of bytes in a temporary file, for passes over more rows than fit in memory."""

import os
from collections.abc import Buffer, Iterable, Iterator
from typing import IO

import lz4.block
import polars as pl

_CHUNK_ROWS = 200_000


class BlockSpool:
    """An append-only list of byte strings, stored in `file`. Several spools can share one file."""

    def __init__(self, file: IO[bytes], *, is_compressed: bool = True) -> None:
        self._file = file
        self._is_compressed = is_compressed
        self._extents: list[tuple[int, int]] = []  # The offset and the size of each block.

    def append(self, block: Buffer) -> None:
        """Add `block` at the end."""
        offset = self._file.seek(0, os.SEEK_END)
        self._extents.append((offset, self._file.write(lz4.block.compress(block) if self._is_compressed else block)))

    def __len__(self) -> int:
        return len(self._extents)

    def __getitem__(self, index: int) -> bytes:
        offset, size = self._extents[index]
        self._file.seek(offset)
        block = self._file.read(size)
        return lz4.block.decompress(block) if self._is_compressed else block


class FrameSpool:
    """An append-only list of data frames, stored in `file`. Several spools can share one file."""

    def __init__(self, file: IO[bytes], *, is_compressed: bool = True) -> None:
        self._blocks = BlockSpool(file, is_compressed=False)  # Polars compresses while it writes, which saves a copy.
        self._is_compressed = is_compressed

    def append(self, frame: pl.DataFrame) -> None:
        """Add `frame` at the end."""
        stream = frame.write_ipc_stream(None, compression="lz4" if self._is_compressed else "uncompressed")
        self._blocks.append(stream.getbuffer())

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, index: int) -> pl.DataFrame:
        return pl.read_ipc_stream(self._blocks[index])

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return map(self.__getitem__, range(len(self)))


class FrameBuffer:
    """Concatenates consecutive frames into chunks, because each operation on a frame has a fixed cost."""

    def __init__(self) -> None:
        self._frames: list[pl.DataFrame] = []
        self._row_count = 0

    def add_frame(self, frame: pl.DataFrame) -> list[pl.DataFrame]:
        """Add `frame`. Return the result of `flush` if the buffer then has _CHUNK_ROWS rows, and else no chunk."""
        self._frames.append(frame)
        self._row_count += len(frame)
        return self.flush() if self._row_count >= _CHUNK_ROWS else []

    def flush(self) -> list[pl.DataFrame]:
        """Empty the buffer. Return its frames as one chunk, or no chunk if it has none."""
        frames, self._frames = self._frames, []
        self._row_count = 0
        return [pl.concat(frames, rechunk=True)] if frames else []


def join_frames(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield the chunks that a FrameBuffer makes of `frames`."""
    buffer = FrameBuffer()
    for frame in frames:
        yield from buffer.add_frame(frame)
    yield from buffer.flush()
