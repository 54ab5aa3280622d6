"""A script that joins six blocks of 40 MB, and prints how far its resident size grew and each block's last value.

NumPy's memory counts only once it is written, so tracemalloc cannot tell. The script needs a process of its own,
as a trial has: blocks that land in the holes of a used heap stay resident after they are freed.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil
import scipy.sparse as sp

from bench.loaders.scvi import joined

LAYOUTS = {"sparse": (sp.csr_matrix, sp.vstack), "dense": (np.asarray, np.vstack)}


def main(layout, method):
    convert, stack = LAYOUTS[layout]
    blocks = [convert(np.full((2000, 5000), number + 1, np.float32)) for number in range(6)]
    process = psutil.Process()
    sizes = [process.memory_info().rss]
    with ThreadPoolExecutor(1) as pool:
        joining = pool.submit({"joined": joined, "stacked": stack}[method], blocks)
        while wait([joining], timeout=0.001).not_done:
            sizes.append(process.memory_info().rss)
    sizes.append(process.memory_info().rss)
    last_column = sp.csr_matrix(joining.result()[1999::2000, -1:]).toarray().ravel()
    print(json.dumps({"growth": max(sizes) - sizes[0], "values": last_column.tolist()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
