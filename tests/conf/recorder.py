"""A Hydra callback that writes down the hooks that it gets."""

import json
from pathlib import Path

from hydra.experimental.callback import Callback


class Recorder(Callback):
    def __init__(self, file):
        self.file = Path(file).absolute()

    def note(self, *event):
        with self.file.open("a") as file:
            print(json.dumps(event), file=file)

    def on_multirun_start(self, config, **_):
        self.note("multirun_start")

    def on_multirun_end(self, config, **_):
        self.note("multirun_end", config.hydra.sweep.dir)

    def on_run_start(self, config, **_):
        self.note("run_start")

    def on_run_end(self, config, job_return, **_):
        self.note("run_end", job_return.return_value)

    def on_job_end(self, config, job_return, **_):
        self.note("job_end", config.hydra.job.num, job_return.return_value)
