"""A loader that is no dataclass and subclasses nothing, with every optional member."""

import json
import sys
from contextlib import contextmanager

from bench import Batch, Footprint, Unsupported


class Plain:
    formats = ("h5ad",)
    preload = ("tabnanny",)  # Nothing else imports it.
    streams = True
    extra = "plain-extra"

    def __init__(self, library, memory_gb, rows_per_read):
        self.requires, self.memory_gb, self.rows_per_read = (library,), memory_gb, rows_per_read

    def resolve(self, stored, request):
        if stored.remote:
            raise Unsupported("Plain was offered a URL.")
        return Plain(self.requires[0], self.memory_gb, self.rows_per_read or request.batch_size)

    def footprint(self, stored, request):
        return Footprint(memory_bytes=self.memory_gb * 10**9)

    def snippet(self, stored, request):
        return f"read_plainly({stored.shape}, batch_size={request.batch_size})"

    @contextmanager
    def open(self, stored, request):
        import anndata
        import numpy as np
        import scipy.sparse as sp

        metrics = {"preloaded": int("tabnanny" in sys.modules), "rows_per_read": self.rows_per_read}
        (request.artifacts / "metrics.json").write_text(json.dumps(metrics))
        (request.artifacts / "conditions.json").write_text(json.dumps({"route": "plainly"}))
        x = sp.vstack([anndata.read_h5ad(path).X for path in stored.paths], format="csr")

        def batches(epoch):
            order = np.random.default_rng([request.seed, epoch]).permutation(x.shape[0])
            for start in range(0, len(order), self.rows_per_read):
                rows = order[start : start + self.rows_per_read]
                yield Batch(x[rows], rows)

        yield batches
