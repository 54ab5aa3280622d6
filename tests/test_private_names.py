"""Every name of a dependency's that the source uses though it is not public, and why no public one would do.

Each has a check that fails when the name moves. The last test finds any use that is missing from the list.
"""

import ast
import ctypes
import inspect
import multiprocessing.forkserver
from importlib.util import find_spec
from pathlib import Path

import h5py
import pytest
import torch

from support import ROOT, need_module


def takes(function, *names):
    return set(names) <= inspect.signature(function).parameters.keys()


def source_of(module, name):
    return inspect.getsource(getattr(need_module(module), name))


CHECKS = {
    # torch has no other kernel that only takes time.
    "_sleep": lambda: takes(torch.cuda._sleep, "cycles"),
    # The public methods refuse a COO tensor that is not coalesced, and coalescing would cost the loader time.
    "_indices": lambda: torch.eye(2).to_sparse()._indices().shape == (2, 2),
    "_values": lambda: torch.eye(2).to_sparse()._values().shape == (2,),
    # Python cannot stop its fork server, which must start anew when the environment changes.
    "_forkserver": lambda: isinstance(multiprocessing.forkserver._forkserver, multiprocessing.forkserver.ForkServer),
    "_forkserver_pid": lambda: multiprocessing.forkserver.ForkServer()._forkserver_pid is None,
    "_stop": lambda: takes(multiprocessing.forkserver.ForkServer._stop),
    # submitit shows a job's script only by submitting it.
    "_make_sbatch_string": lambda: takes(need_module("submitit.slurm.slurm")._make_sbatch_string, "map_count", "gres"),
    "submitit.core._submit": lambda: find_spec("submitit.core._submit"),
    # This is how fsspec names its coroutines. The method without the underscore cannot run inside zarr's loop.
    "_exists": lambda: inspect.iscoroutinefunction(need_module("fsspec.asyn").AsyncFileSystem._exists),
    # A remote store is bound to zarr's own event loop, and only this runs many reads on it at once.
    "zarr.core.sync": lambda: takes(need_module("zarr.core.sync").sync, "coro"),
    # h5py does not tell whether partial chunks are unfiltered, and does not export its lock.
    "H5Pget_chunk_opts": lambda: hasattr(ctypes.PyDLL(h5py.h5p.__file__), "H5Pget_chunk_opts"),
    "phil": lambda: hasattr(h5py.h5p.phil, "__enter__"),
    # numcodecs's Python function needs the GIL. Without this one, blosc is read at half the rate.
    "blosc_decompress_ctx": lambda: hasattr(
        ctypes.CDLL(need_module("numcodecs.blosc").__file__), "blosc_decompress_ctx"
    ),
    # The same holds for deflate's, which are a tenth slower.
    "_deflate": lambda: hasattr(ctypes.CDLL(need_module("deflate._deflate").__file__), "libdeflate_zlib_decompress"),
    # Nothing else shows that Accelerate is about to replace a watched loader.
    "_is_accelerate_prepared": lambda: "_is_accelerate_prepared" in source_of("accelerate", "Accelerator"),
    # Accelerate has no public way to ask whether it is set up, or to name a loader of one's own as the current one.
    "_shared_state": lambda: "_shared_state" in source_of("accelerate.state", "AcceleratorState"),
    "_add_dataloader": lambda: takes(need_module("accelerate.state").GradientState._add_dataloader, "dataloader"),
    "_remove_dataloader": lambda: takes(need_module("accelerate.state").GradientState._remove_dataloader, "dataloader"),
    # Only the store lets ranks compare values without waiting for each other.
    "_get_default_store": lambda: takes(torch.distributed.distributed_c10d._get_default_store),
    # Lightning has no hook between reading a checkpoint and giving its states to the loaders.
    "_load_combined_loader_states": lambda: (
        "def _load_combined_loader_states" in source_of("lightning.pytorch.loops", "_FitLoop")
    ),
    # transformers has no hook that runs before a checkpoint is whole, or that says where to go on.
    "_save_checkpoint": lambda: takes(need_module("transformers").Trainer._save_checkpoint, "model", "trial"),
    "_get_output_dir": lambda: takes(need_module("transformers").Trainer._get_output_dir, "trial"),
    "_init_training_state": lambda: need_module("transformers").Trainer._init_training_state,
    # Before 1.13, scanpy offers no other way to keep two of its steps out of core.
    "scanpy._utils": lambda: need_module("scanpy._utils").axis_nnz.register,
    # google-crc32c's Python function needs the GIL.
    "_crc32c": lambda: hasattr(ctypes.CDLL(need_module("google_crc32c._crc32c").__file__), "crc32c_value"),
    # scVI shows neither the model to a data module, nor a registry without a model, and saves no model that lacks one.
    "_model": lambda: "trainer._model = model" in source_of("scvi.train", "TrainRunner"),
    "_adata": lambda: "self._adata = None" in source_of("scvi.model.base", "BaseModelClass"),
    "_adata_manager": lambda: "self._adata_manager = None" in source_of("scvi.model.base", "BaseModelClass"),
    "_get_most_recent_anndata_manager": lambda: need_module("scvi.model").SCVI._get_most_recent_anndata_manager,
    "_get_summary_stats_from_registry": lambda: (
        need_module("scvi.data").AnnDataManager._get_summary_stats_from_registry
    ),
    # cell-load keeps each file's columns for the life of the process.
    "_cache": lambda: isinstance(need_module("cell_load.utils.data_utils").GlobalH5MetadataCache()._cache, dict),
    # LaminDB ends a run only through `finish`, which takes the script for the run's source.
    "_status_code": lambda: "_status_code" in (Path(find_spec("lamindb").origin).parent / "models/run.py").read_text(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_it_is_still_there(name):
    assert CHECKS[name]()


def foreign_private_names(file):
    """The names with an underscore that a file imports, or reads from an object, and does not define itself."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    own = {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls")
    }
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    own |= {"_asdict", "_replace"}  # These are public, in a NamedTuple.
    return {name for name in used - own if name.startswith("_") and not name.endswith("_")}


def test_the_list_is_whole_and_has_nothing_stale():
    files = list((ROOT / "src").rglob("*.py"))
    found = set().union(*map(foreign_private_names, files))
    assert "_sleep" in found
    assert found - CHECKS.keys() == set()
    source = "".join(file.read_text() for file in files)
    assert [name for name in CHECKS if name not in source] == []
