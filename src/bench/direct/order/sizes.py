"""The default sizes of blocks and buffers. They follow the files and never the machine, so that all ranks agree."""

import math
from dataclasses import dataclass

MOST_THREADS = 16

_BUFFER_ROWS, _BUFFER_BYTES = 16_384, 2**28  # A buffer has the smaller of these,
_GROWN_BUFFER_BYTES = 3 * 2**26  # but may grow to this so that its blocks can be larger,
_TALL_BUFFER_BYTES = 2**30  # and to this so that it holds one row of dense chunks.

_BLOCKS_IN_DATASET = 2**16  # Small datasets are cached, and need no blocks. The larger one is, the more they save.
_DISK_BLOCK_BYTES, _BUCKET_BLOCK_BYTES = 2**19, 2**25  # Larger blocks than these are hardly quicker to read.
_CHUNKS_IN_BLOCK = 8  # A block starts and ends inside chunks, so that about one more than it holds is decoded.
_MOST_BLOCKS_IN_CHUNK = 3  # With smaller blocks, each value would be decoded over four times in an epoch.

# A buffer that holds both of these numbers of blocks gives a `mixing` of 0.95 or more.
_LEAST_BLOCKS, _BLOCKS_FOR_A_BATCH_ROW = 512, 0.625
# A block of a file that was shuffled when it was written counts as many. Enough of them keep epochs from repeating.
_SOURCES_IN_SHUFFLED_BLOCK, _LEAST_SHUFFLED_BLOCKS = 64, 8
_MOST_NEIGHBOURS = 3  # With groups no buffer scatters a block, so a row may bring only so many others into its batch.


@dataclass(frozen=True)
class Layout:
    """What the defaults follow.

    Attributes
    ----------
    row_bytes
        The mean size of a row in a buffer.
    chunk_rows
        How many rows must be decoded to get at one.
    whole_chunks
        Whether chunks end where rows do, so that a block can be whole chunks.
    shuffled
        Whether the rows were shuffled when the files were written.
    share_beside_own_group
        If each batch holds one group, the share of rows that follow a row of their own. Such rows share a batch.
    """

    n_obs: float
    row_bytes: int
    chunk_rows: float = 0
    whole_chunks: bool = False
    remote: bool = False
    shuffled: bool = False
    share_beside_own_group: float = 0


@dataclass(frozen=True)
class Sizes:
    """Rows in a block and in a buffer.

    `mixing_buffer` is the buffer that these blocks need to mix well. `follow_chunks` says that they are whole chunks.
    """

    block: int
    buffer: int
    mixing_buffer: int
    follow_chunks: bool


def plain_buffer_rows(row_bytes: int) -> int:
    """The default buffer, unless default blocks make it grow."""
    return max(1, min(_BUFFER_ROWS, _BUFFER_BYTES // row_bytes))


def whole_batches(rows: int, batch_size: int) -> int:
    return max(1, rows // batch_size) * batch_size


def default_sizes(layout: Layout, batch_size: int, world_size: int, buffer_rows: int | None) -> Sizes:
    """The block that is quickest to read among those that mix well, and its buffer unless that is given.

    Mixing gives way only to chunks that are so large that they would be decoded again and again.
    """
    least_blocks = max(_LEAST_BLOCKS, math.ceil(_BLOCKS_FOR_A_BATCH_ROW * batch_size))
    if layout.shuffled:
        least_blocks = max(_LEAST_SHUFFLED_BLOCKS, least_blocks // _SOURCES_IN_SHUFFLED_BLOCK)
    quick_bytes = min(_DISK_BLOCK_BYTES, layout.n_obs * layout.row_bytes / _BLOCKS_IN_DATASET)
    if layout.remote:
        quick_bytes = _BUCKET_BLOCK_BYTES
    quick_rows = max(1, quick_bytes / layout.row_bytes, _CHUNKS_IN_BLOCK * layout.chunk_rows)
    height = round(layout.chunk_rows)

    if buffer_rows is None:
        grown = min(round(quick_rows * least_blocks), _GROWN_BUFFER_BYTES // layout.row_bytes)
        buffer_rows = max(plain_buffer_rows(layout.row_bytes), grown)
        if layout.whole_chunks and height * layout.row_bytes <= _TALL_BUFFER_BYTES:
            buffer_rows = max(buffer_rows, height + -height % batch_size)
    buffer = whole_batches(buffer_rows, batch_size)

    rows_of_rank = layout.n_obs / world_size
    block = max(1, int(min(quick_rows, min(buffer, rows_of_rank) / least_blocks)))
    if layout.share_beside_own_group and not layout.shuffled:
        block = min(block, 1 + int(_MOST_NEIGHBOURS / layout.share_beside_own_group))
    if layout.n_obs <= buffer:  # Each rank then decodes each chunk once at most, whatever the block.
        return Sizes(block, buffer, mixing_buffer=buffer, follow_chunks=False)
    if layout.whole_chunks:
        block = min(buffer, max(1, block // height) * height)
    else:
        block = max(block, min(buffer, int(layout.chunk_rows / _MOST_BLOCKS_IN_CHUNK)))
    mixing_buffer = buffer if block == 1 else block * least_blocks
    return Sizes(block, buffer, mixing_buffer, follow_chunks=layout.whole_chunks)
