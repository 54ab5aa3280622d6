"""A real MLflow server on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.request import urlopen

from support import until


@contextmanager
def mlflow_server(port, folder, *options, **environment):
    """Its database and its artifacts lie in the folder."""
    uri = f"http://127.0.0.1:{port}"

    def answers():
        assert server.poll() is None
        with suppress(OSError), urlopen(f"{uri}/health") as response:
            return response.status == 200

    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", "sqlite:///server.db", "--workers", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), *options]
    environment = os.environ | environment | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True)
    try:
        until(answers)
        yield uri
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
