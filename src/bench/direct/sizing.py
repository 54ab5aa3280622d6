"""The blocks and the buffer that suit some opened files."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bench.direct.fill.collection import Collection
from bench.direct.fill.pipeline import X
from bench.direct.order.block_shuffle import BlockShuffle, Numbers
from bench.direct.order.population import Population
from bench.direct.order.sizes import BUFFER_BYTES, Layout, default_sizes, plain_buffer_rows, whole_batches


class Whole(NamedTuple):
    """The dataset of which some files are a sample: its rows, and whether it is one shuffled store."""

    n_obs: float
    shuffled: bool


@dataclass(frozen=True)
class Sizing:
    """Gives an order the blocks and the buffer that suit these files and rows.

    `block_rows` and `buffer_rows` are those that were asked for. The defaults are those of the `whole`, if any.
    """

    collections: Mapping[str, Collection]
    block_rows: int | None
    buffer_rows: int | None
    whole: Whole | None

    def sized(self, order: BlockShuffle, population: Population) -> BlockShuffle:
        order, layout = replace(order, file_rows=(), block_values=(), counts_csc_rows=None), self.layout(population)
        if self.block_rows is not None:
            buffer_rows = whole_batches(self.buffer_rows or plain_buffer_rows(layout.row_bytes), order.batch_size)
            return replace(order, block_size=min(order.n_obs, self.block_rows), buffer_size=buffer_rows)
        sizes = default_sizes(layout, order.batch_size, order.world_size, self.buffer_rows)
        follows = sizes.chunks_in_block and population.is_ascending and order.shuffle and population.weights is None
        block_values = self.collections[X].block_values(sizes.chunks_in_block) if follows else ()
        return replace(order, block_size=sizes.block, buffer_size=sizes.buffer, block_values=block_values)

    def block_edges(self, order: BlockShuffle, population: Population) -> Numbers | None:
        """Where the blocks start and end among the population's members, if they follow the chunks."""
        if not order.block_values:
            return None
        edges = self.collections[X].block_edges(order.block_values, counted=bool(order.counts_csc_rows))
        return population.members_before(edges)

    def layout(self, population: Population) -> Layout:
        matrix = self.collections[X]
        layout = replace(
            matrix.layout,
            n_obs=population.size,
            row_bytes=sum(collection.layout.row_bytes for collection in self.collections.values()),
            n_groups=population.n_groups,
            share_beside_own_group=population.share_beside_own_group,
        )
        if population.rows is not None and matrix.chunk_edges is not None and population.is_ascending:
            in_chunks = np.diff(population.members_before(matrix.chunk_edges))
            layout = replace(layout, chunk_rows=float(in_chunks @ in_chunks) / population.size)  # As a row sees it.
        if self.whole:
            n_selected = self.whole.n_obs * population.size / matrix.source.shape[0]
            return replace(layout, n_obs=n_selected, shuffled=self.whole.shuffled or layout.shuffled)
        return layout

    def packs(self, order: BlockShuffle) -> bool:
        """Whether a buffer is so large that its rows should wait in it packed, at the cost of a second copy."""
        layouts = [collection.layout for collection in self.collections.values()]
        is_large = min(order.buffer_size, order.n_obs) * sum(layout.row_bytes for layout in layouts) > BUFFER_BYTES
        return is_large and (self.buffer_rows is None or any(layout.compressed for layout in layouts))
