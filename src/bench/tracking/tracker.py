"""The way to MLflow. It may be slow or dead, and must never cost a result or more than a few seconds."""

import importlib.util
import json
import logging
import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from bench.console import one_line, shown, warn
from bench.contracts import InputError
from bench.redact import redact
from bench.results.folder import CaseFolder
from bench.results.schema import Result

_SQLITE = "sqlite:///"
# With MLflow's own defaults, one call to a dead server takes four minutes.
_IMPATIENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "8",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
_MOST_COMPARED = 50


def tracking_uri(given: str | None) -> str:
    """A local database gets an absolute path, so that `bench sync` finds it from any folder."""
    uri = given or os.environ.get("MLFLOW_TRACKING_URI") or "mlflow.db"
    if uri.startswith(_SQLITE) or ("://" not in uri and uri.endswith((".db", ".sqlite"))):
        return _SQLITE + str(Path(uri.removeprefix(_SQLITE)).expanduser().absolute())
    if uri.startswith("file:") or ("://" not in uri and not uri.startswith("databricks")):
        raise InputError(
            f"MLflow cannot track to {uri}. Give a database, such as sqlite:///mlflow.db, or a server's URL."
        )
    return uri


def database_of(uri: str) -> Path | None:
    """The file behind what `tracking_uri` returned, if it is a local database."""
    return Path(uri.removeprefix(_SQLITE)) if uri.startswith(_SQLITE) else None


class Tracker:
    def __init__(self, uri: str | None, experiment: str) -> None:
        self.uri, self.experiment = tracking_uri(uri), experiment
        self.shown_uri = str(redact(self.uri))
        self.database = database_of(self.uri)
        self.is_server = self.uri.startswith(("http://", "https://"))
        self.is_installed = importlib.util.find_spec("mlflow") is not None
        self.n_new = 0
        self._client: Any = None
        self._experiment_id = ""
        self._logged: set[CaseFolder] = set()
        self._down = self._warned = False

    def connect(self) -> None:
        """Early, so that the user hears of a problem while they are still looking."""
        self._attempt(lambda: None)

    def log(self, folder: CaseFolder) -> None:
        def act() -> None:
            from bench.tracking.mlflow_run import log_once

            with _lock(folder.path / ".mlflow.lock"):
                self.n_new += log_once(self._client, self._experiment_id, folder, folder.read())
            self._logged.add(folder)

        if folder not in self._logged:
            self._attempt(act)

    def attach(self, result: Result, files: Sequence[Path]) -> None:
        def act() -> None:
            from bench.tracking.mlflow_run import attach

            attach(self._client, self._experiment_id, result, files)

        self._attempt(act)

    def log_all(self, folders: Sequence[CaseFolder]) -> bool:
        """Give a server that was down one more chance. Returns whether every case is now logged."""
        self._down = False
        for folder in folders:
            self.log(folder)
        return self.is_installed and not self._down

    def require(self) -> None:
        """For the commands that have no other purpose."""
        if not self.is_installed:
            raise InputError("MLflow is not installed. Run `pip install mlflow`, or use a machine that has it.")

    def how_to_view(self) -> str:
        if self.is_server:
            return f"{self.shown_uri.rstrip('/')}/{_runs_page(self._experiment_id)}"
        words = ["bench", "ui"] + ([] if self.uri == tracking_uri(None) else ["--tracking-uri", self.shown_uri])
        return shlex.join(words + ([] if self.experiment == "loaderbench" else ["--experiment", self.experiment]))

    def pages(self) -> dict[str, str]:
        """Where in the UI the runs are, and where the latest campaign's are compared."""
        try:
            experiment = self._open().get_experiment_by_name(self.experiment)
            if experiment is None:
                names = ", ".join(experiment.name for experiment in self._client.search_experiments())
                raise InputError(
                    f"{self.shown_uri} has no experiment {self.experiment}. Give --experiment, one of: {names}."
                )
            runs = self._client.search_runs(
                [experiment.experiment_id], "tags.status = 'ok'", max_results=_MOST_COMPARED
            )
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Cannot read {self.shown_uri}: {_cause(error)}") from None
        latest = [run.info.run_id for run in runs if run.data.tags["campaign"] == runs[0].data.tags["campaign"]]
        pages = {"Runs": _runs_page(experiment.experiment_id)}
        if latest:
            ids, experiments = (
                quote(json.dumps(own, separators=(",", ":"))) for own in (latest, [experiment.experiment_id])
            )
            pages["Comparison"] = f"#/compare-runs?runs={ids}&experiments={experiments}"
        return pages

    def health(self) -> str:
        if not self.is_installed:
            return "MLflow is not installed. `bench sync` logs the results on a machine that has it"
        if self.database and not self.database.exists():
            return f"{shown(self.database)} (the first run will create it)"
        try:
            self._open().search_experiments(max_results=1)
        except Exception as error:
            return f"{self.shown_uri} does not answer: {redact(_cause(error))}"
        return f"{self.shown_uri} (reachable)"

    def _attempt(self, act: Callable[[], None]) -> None:
        if self._down or not self.is_installed:
            return
        try:
            if self.database:
                self.database.parent.mkdir(parents=True, exist_ok=True)
            # Processes that create a database together crash, and two that log one case together log it twice.
            with _lock(self.database and self.database.with_name(f"{self.database.name}.lock")):
                self._experiment_id = self._experiment_id or self._find_experiment()
                act()
        except Exception as error:
            self._down = True
            if not self._warned:
                warn(
                    redact(
                        f"Cannot log to MLflow at {self.shown_uri} ({_cause(error)}). The results are safe: "
                        "`bench sync` logs them later."
                    )
                )
            self._warned = True

    def _open(self) -> Any:
        if self._client is None:
            for name, value in _IMPATIENT.items():
                os.environ.setdefault(name, value)
            import mlflow
            import mlflow.store.db.utils

            for name in ("mlflow", "alembic", "urllib3"):
                logging.getLogger(name).setLevel(logging.CRITICAL)
            mlflow.store.db.utils.MAX_RETRY_COUNT = 1  # A dead database has no setting, and costs 100 s.
            os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
            self._client = mlflow.MlflowClient(self.uri)
        return self._client

    def _find_experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        client = self._open()
        if client.get_experiment_by_name(self.experiment) is None:
            try:
                client.create_experiment(self.experiment, self.database and (self.database.parent / "mlruns").as_uri())
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        experiment = client.get_experiment_by_name(self.experiment)
        if experiment.lifecycle_stage == "deleted":
            raise InputError(f"the experiment {self.experiment} was deleted: restore it, or set mlflow.experiment")
        return str(experiment.experiment_id)


def _lock(path: Path | None) -> AbstractContextManager[object]:
    return FileLock(path) if path and os.access(path.parent, os.W_OK) else nullcontext()


def _runs_page(experiment_id: str) -> str:
    return f"#/experiments/{experiment_id}/runs?workflowType=machine_learning"  # Otherwise an empty GenAI page opens.


def _cause(error: BaseException) -> str:
    """The innermost error, since MLflow wraps a refused connection in three others."""
    while not isinstance(error, InputError) and (inner := error.__cause__ or error.__context__):
        error = inner
    return str(error) if isinstance(error, InputError) else one_line(error)
