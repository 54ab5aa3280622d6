"""Every metric's label, unit and direction. docs/methodology.md says how each is measured."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Metric:
    label: str
    unit: str = ""
    better: Literal["higher", "lower"] | None = None


METRICS = {
    "samples_per_sec": Metric("throughput", "samples/s", "higher"),
    "samples_per_sec_low": Metric("throughput, lower end of the 95% interval", "samples/s"),
    "samples_per_sec_high": Metric("throughput, upper end of the 95% interval", "samples/s"),
    "samples_per_sec_spread": Metric("spread of the trials"),
    "slowest_rank_samples_per_sec": Metric("throughput of the slowest rank", "samples/s", "higher"),
    "first_epoch_samples_per_sec": Metric("throughput of the first epoch, with opening", "samples/s", "higher"),
    "first_epoch_seconds": Metric("time for the first epoch, with opening", "s", "lower"),
    "job_seconds": Metric("time for the whole job", "s", "lower"),
    "mb_per_sec": Metric("throughput", "MB/s", "higher"),
    "us_per_sample": Metric("time for a sample", "µs", "lower"),
    "epoch_hours": Metric("time for one epoch of the whole dataset", "h", "lower"),
    "open_seconds": Metric("time to open", "s", "lower"),
    "first_batch_seconds": Metric("time to the first batch", "s", "lower"),
    "latency_p50_ms": Metric("batch latency, median", "ms", "lower"),
    "latency_p95_ms": Metric("batch latency, p95", "ms", "lower"),
    "latency_p99_ms": Metric("batch latency, p99", "ms", "lower"),
    "wait_p50_ms": Metric("wait for a batch, median", "ms", "lower"),
    "wait_p95_ms": Metric("wait for a batch, p95", "ms", "lower"),
    "wait_p99_ms": Metric("wait for a batch, p99", "ms", "lower"),
    "fetch_ms": Metric("fetch", "ms", "lower"),
    "transfer_ms": Metric("transfer", "ms", "lower"),
    "densify_ms": Metric("densify", "ms", "lower"),
    "model_limit_samples_per_sec": Metric("the model's limit", "samples/s"),
    "compute_ms": Metric("training step", "ms"),
    "compute_share": Metric("share of time computing", "", "higher"),
    "wait_share": Metric("share of time waiting for data", "", "lower"),
    "wait_share_low": Metric("share of time waiting for data, lower end of the 95% interval"),
    "wait_share_high": Metric("share of time waiting for data, upper end of the 95% interval"),
    "mixing": Metric("mixing", "", "higher"),
    "label_entropy_bits": Metric("label entropy", "bits", "higher"),
    "label_entropy_random_bits": Metric("label entropy of random batches", "bits"),
    "epoch_repeat": Metric("repetition between epochs", "", "lower"),
    "distinct_share": Metric("share of an epoch's rows that are not repeats"),
    "peak_memory_mb": Metric("peak memory", "MB", "lower"),
    "kept_mb": Metric("rows kept in memory", "MB", "lower"),
    "job_memory_mb": Metric("memory of the whole job", "MB", "lower"),
    "busy_cpus": Metric("CPUs kept busy", "", "lower"),
    "cpu_seconds": Metric("CPU time", "s"),
    "other_cpus": Metric("CPUs busy with other work", "", "lower"),
    "disk_read_mb": Metric("read from disk", "MB"),
    "bytes_read_per_byte": Metric("bytes read from disk for each byte delivered", "", "lower"),
    "host_network_mb": Metric("network, host-wide", "MB"),
    "gpu_utilization_percent": Metric("GPU utilisation", "%"),
    "peak_gpu_memory_mb": Metric("peak GPU memory", "MB", "lower"),
    "host_copy_mb_per_sec": Metric("the host's memory-copy limit", "MB/s"),
    "host_disk_mb_per_sec": Metric("the host's disk limit", "MB/s"),
    "host_bus_mb_per_sec": Metric("the limit of the bus to the GPU", "MB/s"),
    "bus_bytes_per_sample": Metric("a sample's size on the bus", "bytes", "lower"),
    "copy_limit_samples_per_sec": Metric("memory-copy limit", "samples/s"),
    "disk_limit_samples_per_sec": Metric("disk limit", "samples/s"),
    "bus_limit_samples_per_sec": Metric("bus limit", "samples/s"),
    "store_size_mb": Metric("store size", "MB", "lower"),
    "conversion_seconds": Metric("conversion time", "s", "lower"),
}
