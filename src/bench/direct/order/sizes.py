"""The default sizes of blocks and buffers. They follow the files and never the machine, so that all ranks agree."""

import math
from dataclasses import dataclass

MOST_THREADS = 16

_BUFFER_ROWS, BUFFER_BYTES = 16_384, 2**28  # A buffer has the smaller of these,
_GROWN_BUFFER_BYTES = 3 * 2**26  # but may grow to this so that its blocks can be larger,
_MOST_BUFFER_VALUES = 2**28  # and to so many values, packed, so that no chunk is decoded and no block is read twice.
_MOST_BUFFER_ROWS = 2**20  # However short they are, since planning a row's read takes some 200 bytes.
_LEAST_FULL_BUFFERS = 4  # With fewer in an epoch they are made equal, since a short last one mixes less well.
_BATCHES_OF_A_GROUP = 4  # A buffer with so many of each group splits few blocks with its neighbours.

_BLOCKS_IN_DATASET = 2**16  # Small datasets are cached, and need no blocks. The larger one is, the more they save.
_DISK_BLOCK_BYTES, _BUCKET_BLOCK_BYTES = 2**19, 2**25  # Larger blocks than these are hardly quicker to read.
_CHUNKS_IN_BLOCK = 8  # A block ends inside a chunk, which may have to be decoded whole for that.

# A buffer that holds both of these numbers of blocks gives a `mixing` of 0.95 or more.
_LEAST_BLOCKS, _BLOCKS_FOR_A_BATCH_ROW = 512, 0.625
# A block of a file that was shuffled when it was written counts as many. Enough of them keep epochs from repeating.
_SOURCES_IN_SHUFFLED_BLOCK, _LEAST_SHUFFLED_BLOCKS = 64, 8
# With groups no buffer scatters a block, so a row may bring only so many others into its batch, on average.
_MOST_NEIGHBOURS = 0.75


@dataclass(frozen=True)
class Layout:
    """What the defaults follow.

    Attributes
    ----------
    row_bytes
        The mean size of a row in a buffer.
    chunk_rows
        How many rows must be decoded to get at one.
    compressed
        Whether those are a codec's chunks, which blocks can follow.
    by_column
        Whether any file is CSC, and so must be decoded whole to get at a row.
    shuffled
        Whether the rows were shuffled when the files were written.
    n_groups, share_beside_own_group
        If each batch holds one group, how many there are, and the share of rows that follow one of their own.
    """

    n_obs: float
    row_bytes: int
    chunk_rows: float = 0
    compressed: bool = False
    sparse: bool = True
    remote: bool = False
    by_column: bool = False
    shuffled: bool = False
    n_groups: int = 0
    share_beside_own_group: float = 0


@dataclass(frozen=True)
class Sizes:
    """Rows in a block and in a buffer. Unless `chunks_in_block` is 0, a block can be so many whole chunks."""

    block: int
    buffer: int
    chunks_in_block: int


def plain_buffer_rows(row_bytes: int) -> int:
    """The default buffer, unless default blocks make it grow."""
    return max(1, min(_BUFFER_ROWS, BUFFER_BYTES // row_bytes))


def whole_batches(rows: int, batch_size: int) -> int:
    return max(1, rows // batch_size) * batch_size


def default_sizes(layout: Layout, batch_size: int, world_size: int, buffer_rows: int | None) -> Sizes:
    """The block that is quickest to read among those that mix well, and its buffer unless that is given."""
    least_blocks = max(_LEAST_BLOCKS, math.ceil(_BLOCKS_FOR_A_BATCH_ROW * batch_size))
    if layout.shuffled:
        least_blocks = max(_LEAST_SHUFFLED_BLOCKS, least_blocks // _SOURCES_IN_SHUFFLED_BLOCK)
    quick_bytes = min(_DISK_BLOCK_BYTES, layout.n_obs * layout.row_bytes / _BLOCKS_IN_DATASET)
    if layout.remote or layout.by_column:
        quick_bytes = _BUCKET_BLOCK_BYTES
    quick_rows = max(1, quick_bytes / layout.row_bytes, _CHUNKS_IN_BLOCK * layout.chunk_rows)
    rows_of_rank = layout.n_obs / world_size
    can_follow = layout.compressed and layout.chunk_rows >= 1 and not layout.shuffled

    if buffer_rows is None:
        grown = min(round(quick_rows * least_blocks), _GROWN_BUFFER_BYTES // layout.row_bytes)
        buffer_rows = max(plain_buffer_rows(layout.row_bytes), grown)
        for_chunks = layout.chunk_rows * least_blocks + batch_size if can_follow else 0
        if for_chunks and 1 <= (n_full := rows_of_rank // max(for_chunks, buffer_rows)) < _LEAST_FULL_BUFFERS:
            for_chunks = rows_of_rank / n_full + batch_size
        most_rows = min(_MOST_BUFFER_ROWS, _MOST_BUFFER_VALUES * (8 if layout.sparse else 4) // layout.row_bytes)
        if layout.by_column or (layout.remote and can_follow):  # A pass over a file, or a request, costs far more.
            n_buffers = -(-rows_of_rank // most_rows)
            for_chunks = rows_of_rank / n_buffers + batch_size if math.isfinite(rows_of_rank) else most_rows
        batch_of_each = layout.n_groups * batch_size * (1 - layout.share_beside_own_group)
        for_groups = _BATCHES_OF_A_GROUP * batch_of_each if batch_of_each <= most_rows else 0
        buffer_rows = max(buffer_rows, min(math.ceil(max(for_chunks, for_groups)), most_rows))
    buffer = whole_batches(buffer_rows, batch_size)

    block = max(1, min(quick_rows, min(buffer, rows_of_rank) / least_blocks))
    if layout.share_beside_own_group and not layout.shuffled:
        block = min(block, 1 + _MOST_NEIGHBOURS / layout.share_beside_own_group)
    n_chunks = int(block / layout.chunk_rows) if can_follow else 0
    return Sizes(round(n_chunks * layout.chunk_rows) if n_chunks else int(block), buffer, n_chunks)
