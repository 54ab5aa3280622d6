"""Importing this makes zarrs read and write all zarr arrays of the process, as the harness's stores and loaders expect.

It is several times faster on local disks, and hands back to Python what it cannot read. The library never imports
this module, since the choice is not a library's to make.
"""

import zarr

from bench.cells.zarr_files import RECTILINEAR_CHUNKS

zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline", **RECTILINEAR_CHUNKS})
