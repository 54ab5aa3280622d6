"""A real S3 server, SeaweedFS, on loopback."""

import json
import shutil
import subprocess
from collections import namedtuple
from contextlib import contextmanager, suppress

from support import free_port, need, until

KEY, SECRET = "tester", "hunter2hunter2"
READER = "reader"  # The key of a user who may read objects, and not list them.

Server = namedtuple("Server", "environment files")


@contextmanager
def running_s3(folder, volume_mb=64):
    """Yields the environment that reaches the server, and a file system on it.

    It has the bucket `atlas`. Anyone may read one named `public`.
    """
    need(shutil.which("weed"), "SeaweedFS's `weed` on PATH")
    import s3fs

    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    reader = {"name": "reader", "credentials": [{"accessKey": READER, "secretKey": SECRET}], "actions": ["Read:atlas"]}
    anyone = {"name": "anonymous", "actions": ["Read:public", "List:public"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, reader, anyone]}))
    ports = {
        f"{role}.port{kind}": free_port() for role in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", **ports}
    flags |= {"s3.config": folder / "s3.json", "master.volumeSizeLimitMB": volume_mb, "volume.max": 50}
    flags["s3.port.iceberg"] = 0  # Off. Two servers at once would both take its fixed port.
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (folder / "weed.log").open("w") as log:
        command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    # While it adds volumes, the server may answer an upload with an internal error, or after 15 s. One that has timed
    # out still lands later, and so changes the object's time in the middle of a test.
    patience = {"retries": {"max_attempts": 5}, "read_timeout": 120}
    files = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint, config_kwargs=patience)

    def ready():
        with suppress(Exception):
            files.mkdirs("atlas", exist_ok=True)
            files.pipe("atlas/ready", b"yes")
            return True

    try:
        until(ready)
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_DEFAULT_REGION": "us-east-1"}
        # homeobox's libraries refuse an endpoint without TLS unless told otherwise.
        yield Server(keys | {"AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": "true"}, files)
    finally:
        server.kill()
        server.wait()
