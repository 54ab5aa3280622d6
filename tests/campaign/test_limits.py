"""Input that is too large, and machines that run out of something."""

import errno
import fcntl
import os
import resource
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
import scipy.sparse as sp

from bench.cells.errors import InputError
from bench.system.console import ctrl_c_never_lost
from bench.trial.machine import measuring_alone
from support import CONF, QUICK, ROOT, counts, need, need_module, until, write


@pytest.mark.parametrize("dry_run", ["true", "false"])
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("seed=range(0,1000) batch_size=range(1,1001)", "1,000,000 combinations, and a campaign may have 10,000"),
        ("seed=range(0,1000000000)", "over 10,000 values"),
        ("seed=shuffle(range(0,1000000000))", "over 10,000 values"),
        ("step_ms=range(0,1,1e-9)", "over 10,000 values"),
        ("seed=range(0,5,0)", "step of 0"),
        ("repeats=1000000", "less than or equal to 1000"),
        ("loader=annbatch batch_size=1000000000", "less than or equal to 10000000"),
        ("dataset.n_obs=1e13 dataset.n_files=1e12", "free, and this needs"),
        ("dataset=files dataset.path=" + "{a,b}" * 40, "over 100,000 names"),
    ],
)
def test_input_past_a_limit_is_refused(bench, arguments, words, dry_run):
    assert bench("dataset=tiny", *arguments.split(), f"dry_run={dry_run}", "-m").refused(words)


@pytest.mark.parametrize(
    "settings",
    [
        "loader=annbatch loader.preload_nchunks=1e12",
        "loader=annbatch loader.chunk_size=1e12",
        "loader=scdataset loader.num_workers=1e6",
        "loader=direct dataset.n_vars=1e7 dataset.nnz_per_row=1 output=dense batch_size=6000",  # Only without a GPU.
    ],
)
def test_a_dry_run_lists_as_skipped_what_would_not_fit(bench, settings, monkeypatch):
    monkeypatch.setattr("bench.campaign.local.probe_cuda", lambda: type("NoCuda", (), {"gpus": ()}))
    assert "skipped: These settings need about" in bench("dataset=tiny", *settings.split(), "dry_run=true").out


@pytest.mark.parametrize(
    "setting", ["hardware.partition", "hardware.account", "+hydra.launcher.additional_parameters.comment"]
)
def test_a_line_break_does_not_become_a_line_of_the_job_script(bench, setting):
    outcome = bench("dataset=tiny", "hardware=slurm_cpu", f"{setting}='gpu\ntouch pwned'", "dry_run=true")
    assert outcome.refused("control character")


def test_ctrl_c_within_a_finaliser_still_stops_the_command():
    def work():
        weakref.finalize(type("Thing", (), {})(), signal.raise_signal, signal.SIGINT)
        time.sleep(20)

    with ctrl_c_never_lost(), pytest.raises(KeyboardInterrupt):
        work()


def test_ctrl_c_ends_the_wait_for_another_measurement_after_polars_was_imported(monkeypatch):
    need_module("polars")
    monkeypatch.setenv("BENCH_LOCK_DIR", ".")
    script = "import polars; from bench.trial.machine import measuring_alone; measuring_alone().__enter__()"
    with measuring_alone():
        waiting = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True)
        until(lambda: f" {waiting.pid} " in Path("/proc/locks").read_text(), 60)
        waiting.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in waiting.communicate(timeout=30)[1]


def test_a_missing_folder_for_the_lock_is_named(bench, monkeypatch):
    monkeypatch.setenv("BENCH_LOCK_DIR", "absent")
    assert bench(*QUICK).refused("BENCH_LOCK_DIR=absent", "Create it")


def test_the_lock_works_where_it_needs_a_writable_descriptor(monkeypatch):
    """Linux turns flock on NFS into a lock of this other kind."""
    monkeypatch.setattr(fcntl, "flock", fcntl.lockf)
    monkeypatch.setenv("BENCH_LOCK_DIR", ".")
    code = "import fcntl; fcntl.lockf(open('loaderbench.lock', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with measuring_alone():
        assert b"BlockingIOError" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
    assert Path("loaderbench.lock").stat().st_mode & 0o666 == 0o666


def test_another_user_waits_for_the_lock_and_then_takes_it(monkeypatch):
    need(os.geteuid() == 0, "root, to be another user")
    Path.cwd().chmod(0o1777)  # As /tmp is.
    monkeypatch.setenv("BENCH_LOCK_DIR", ".")
    script = (
        "import os; from bench.trial.machine import measuring_alone; "
        "os.setgid(65534); os.setuid(65534); measuring_alone().__enter__()"
    )
    with measuring_alone():
        other = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True)
        until(lambda: other.poll() is not None or f" {other.pid} " in Path("/proc/locks").read_text(), 60)
    assert "waiting for another measurement" in other.communicate(timeout=30)[1]
    assert other.returncode == 0


def test_too_few_descriptors_are_named_with_the_cure(launch):
    Path("many").mkdir()
    content = write(Path("one.h5ad"), sp.csr_matrix(counts())).read_bytes()
    for index in range(140):
        Path(f"many/{index}.h5ad").write_bytes(content)
    command = [*QUICK, "dataset=files", "dataset.path=many", "loader=scdataset"]
    outcome = launch(*command, prefix=["prlimit", "--nofile=128"]).finish()
    assert "Raise `ulimit -n`" in outcome.out + outcome.err
    assert "Traceback" not in outcome.err


@pytest.mark.slow
def test_a_limit_on_a_files_size_ends_any_h5ad_conversion_with_its_cure():
    """HDF5 crashes at exit if it could not write a small array, so each limit gets a process."""
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}, capture_output=True, text=True
    )
    assert done.stdout.count("Raise `ulimit -f`") == done.stdout.count("exit 0") == 12, done.stdout + done.stderr


@pytest.fixture
def small_disk():
    """A function from a size to the start of a command, for which the folder `disk` then is a disk of that size."""
    Path("disk").mkdir()
    need(os.geteuid() == 0, "root, to mount a small disk")
    return lambda size: ["unshare", "-m", "sh", "-c", f'mount -t tmpfs -o size={size} small disk && exec "$@"', "sh"]


def test_a_full_disk_for_the_results_is_named_before_and_during_a_campaign(launch, small_disk):
    command = [*QUICK, "--config-dir", CONF, "loader=faulty", "loader.fault=fill_the_disk", "hydra.sweep.dir=disk/out"]
    assert launch(*command, prefix=small_disk("1m")).finish().refused("The results need about", "hydra.sweep.dir")
    outcome = launch(*command, prefix=small_disk("16m")).finish()
    assert (outcome.status, "Traceback" in outcome.err) == (1, False), outcome.err
    assert f"{os.strerror(errno.ENOSPC)}" in outcome.err
    assert "Make room on that disk" in outcome.err


def convert_under_limits():
    from bench.datasets.generated import Generated
    from bench.stores.h5ad import H5ad
    from bench.stores.h5ad_compact import H5adCompact
    from bench.stores.prepare import Data
    from bench.writers.cache import Cache

    cache = Cache(Path("data"))
    for store in (H5ad(chunk_size=64), H5ad(compressor="gzip"), H5adCompact()):
        data = Data(Generated(3000, 1000, n_files=1, nnz_per_row=100), store, cache)
        prepared = data.prepare()
        cache.remove(cache.find(prepared.name))
        for share in (0.001, 0.5, 0.85, 0.97):
            if not (child := os.fork()):
                resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * prepared.size_bytes),) * 2)
                with pytest.raises(InputError) as refusal:
                    data.prepare()
                print(refusal.value)
                sys.exit()
            print("exit", os.waitpid(child, 0)[1], flush=True)


if __name__ == "__main__":
    convert_under_limits()
