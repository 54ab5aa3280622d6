"""The connection to MLflow. A slow or dead server must never cost a result, or more than a few seconds."""

import importlib.util
import logging
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from bench.cells.errors import InputError
from bench.results.folder import CaseFolder
from bench.results.schema import Result
from bench.system.console import explained, shown, warn
from bench.system.redact import redact
from bench.tracking import mlflow_pages

_SQLITE = "sqlite:///"
# With MLflow's own defaults, one call to a dead server takes four minutes.
_ENVIRONMENT_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "8",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
# By the words of the error. The first that matches is given.
_CURES = {
    r"out-of-date database schema": "Back it up and run `mlflow db upgrade` on it, or choose another database.",
    r"not a database|disk image is malformed": (
        "The file is damaged. Move it aside, and `bench sync multirun` makes a new one from the results."
    ),
    r"\b401\b|UNAUTHENTICATED": "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN.",
    r"\b403\b|PERMISSION_DENIED": "Ask the server's owner for that permission, or set mlflow.experiment to your own.",
}


def tracking_uri(given: str | None) -> str:
    """Where to log: the given URI or database file, or else MLFLOW_TRACKING_URI, or else ./mlflow.db.

    A local database gets an absolute path, so that `bench sync` finds it from any folder.
    """
    uri = given or os.environ.get("MLFLOW_TRACKING_URI") or "mlflow.db"
    has_scheme = "://" in uri
    if uri.startswith(_SQLITE) or (not has_scheme and uri.endswith((".db", ".sqlite"))):
        return _SQLITE + str(Path(uri.removeprefix(_SQLITE)).expanduser().absolute())
    is_folder = uri.startswith("file:") or (not has_scheme and not uri.startswith("databricks"))
    if is_folder:  # MLflow refuses its old file store.
        raise InputError(
            f"MLflow cannot track to {uri}. Give a database, such as sqlite:///mlflow.db, or a server's URL."
        )
    return uri


def database_of(uri: str) -> Path | None:
    """The file behind what `tracking_uri` returned, if it is a local database."""
    return Path(uri.removeprefix(_SQLITE)) if uri.startswith(_SQLITE) else None


class Links(NamedTuple):
    """Within MLflow's UI: a campaign's name and its pages by their titles, and the name and runs of each recent one."""

    name: str
    pages: dict[str, str]
    others: list[tuple[str, str]]


class Tracker:
    """Logs results to one MLflow experiment, and imports MLflow only when it is first needed.

    Logging never raises. What MLflow refuses is named in a warning, and all else is still logged. If it does not answer
    at all, nothing more is tried until `log_all`. `n_new` counts the runs that were not there before.
    """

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
        self._down = False
        self._n_missed = 0
        self._campaign_with_view = ""
        self._warned_of: set[str] = set()

    def connect(self) -> None:
        """Find or create the experiment. Call this early, so that the user hears of a problem while still looking."""
        self._attempt("anything", lambda: None)

    def log(self, folder: CaseFolder) -> None:
        """Log a case as a run, unless it is logged already."""

        def act() -> None:
            from bench.tracking.mlflow_run import log_once

            n_missed = self._n_missed
            with _lock(folder.path / ".mlflow.lock"):
                self.n_new += log_once(self._client, self._experiment_id, folder, folder.read(), self._left_out)
            if self._n_missed == n_missed:
                self._logged.add(folder)

        if folder not in self._logged:
            self._attempt(f"the case in {shown(folder.path)}", act)

    def attach(self, result: Result, files: Sequence[Path], description: str = "") -> None:
        """Add a campaign's report to the run of one of its cases, and save a view of the campaign's runs."""

        def act() -> None:
            from bench.tracking.mlflow_run import attach

            attach(self._client, self._experiment_id, result, files, description)

        self._attempt("the report", act)
        self._attempt("a view of the runs", lambda: self._save_views(result.campaign))

    def log_all(self, folders: Sequence[CaseFolder]) -> bool:
        """Log these cases, with one more try at a server that was down. Returns whether all are now logged."""
        self._down = False
        for folder in folders:
            self.log(folder)
        return self.is_installed and not self._down and self._logged.issuperset(folders)

    def require(self) -> None:
        """Raise if MLflow is not installed. This is for the commands that can do nothing without it."""
        if not self.is_installed:
            raise InputError("MLflow is not installed. Run `pip install mlflow`, or use a machine that has it.")

    def how_to_view(self, root: Path | None = None) -> str:
        """The URL of the runs on a server, or the command that shows a database's, or those of one campaign in it."""
        if self.is_server:
            page = mlflow_pages.runs_table(self._experiment_id, self._campaign_with_view)
            return f"{self.shown_uri.rstrip('/')}/{page}"
        command = ["bench", "ui", *([shown(root)] if root else [])]
        if self.uri != tracking_uri(None):
            command += ["--tracking-uri", self.shown_uri]
        if self.experiment != "loaderbench":
            command += ["--experiment", self.experiment]
        return shlex.join(command)

    def links(self, campaign: str | None = None) -> Links:
        """To the runs, charts and report of the campaign with this id, or else of the latest, and to recent ones."""
        try:
            experiment = self._open().get_experiment_by_name(self.experiment)
            if experiment is None:
                names = ", ".join(experiment.name for experiment in self._client.search_experiments())
                raise InputError(
                    f"{self.shown_uri} has no experiment {self.experiment}. Give --experiment, one of: {names}."
                )
            recent = mlflow_pages.recent_campaigns(self._client, experiment.experiment_id)
            if not (campaign := campaign or next(iter(recent), None)):
                return Links("", {"All runs": mlflow_pages.runs_table(experiment.experiment_id)}, [])
            others = [
                (name, mlflow_pages.runs_table(experiment.experiment_id, other))
                for other, name in recent.items()
                if other != campaign and mlflow_pages.view_tag(other) in experiment.tags
            ]
            return Links(recent.get(campaign, ""), self._pages_of(experiment, campaign), others)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Cannot read {self.shown_uri} ({cause(error)}). {cure(error)}".strip()) from None

    def _pages_of(self, experiment: Any, campaign: str) -> dict[str, str]:
        """A campaign that is still running, or that an earlier release logged, gets its views here."""
        experiment_id, pages = experiment.experiment_id, {}
        runs = mlflow_pages.runs_of_campaign(self._client, experiment_id, campaign)
        if not runs:
            raise InputError(f"{self.shown_uri} has no runs of that campaign. Log them first, with `bench sync`.")
        self._experiment_id = experiment_id
        tags = dict(experiment.tags)
        with self._left_out("a view of the runs", is_missed=False):
            for name, view in mlflow_pages.views(campaign, runs).items():
                if tags.get(tag := mlflow_pages.view_tag(name)) != view:
                    self._client.set_experiment_tag(experiment_id, tag, view)
                    tags[tag] = view
        if mlflow_pages.view_tag(campaign) in tags:
            pages["Runs"] = mlflow_pages.runs_table(experiment_id, campaign)
            pages["Comparison"] = mlflow_pages.campaign_charts(experiment_id, campaign)
        if with_report := [run for run in runs if "report" in run.data.tags]:
            pages |= mlflow_pages.report_pages(with_report[0])
        of_all = mlflow_pages.ALL_RUNS if mlflow_pages.view_tag(mlflow_pages.ALL_RUNS) in tags else ""
        return pages | {"All runs": mlflow_pages.runs_table(experiment_id, of_all)}

    def _save_views(self, campaign: str) -> None:
        runs = mlflow_pages.runs_of_campaign(self._client, self._experiment_id, campaign)
        for name, view in mlflow_pages.views(campaign, runs).items():
            self._client.set_experiment_tag(self._experiment_id, mlflow_pages.view_tag(name), view)
        self._campaign_with_view = campaign

    def health(self) -> str:
        """One line for `bench doctor` on whether logging will work."""
        if not self.is_installed:
            return "MLflow is not installed. `bench sync` logs the results on a machine that has it"
        if self.database and not self.database.exists():
            return f"{shown(self.database)} (the first run will create it)"
        try:
            self._open().search_experiments(max_results=1)
        except Exception as error:
            return f"{self.shown_uri} does not answer: {redact(cause(error))}. {cure(error)}".strip()
        return f"{self.shown_uri} (reachable)"

    def _attempt(self, what: str, act: Callable[[], None]) -> None:
        """Connect and call `act`, which logs `what`. If MLflow does not answer, warn, and count it as down."""
        if self._down or not self.is_installed:
            return
        try:
            lock_file = None
            if self.database:
                self.database.parent.mkdir(parents=True, exist_ok=True)
                lock_file = self.database.with_name(f"{self.database.name}.lock")
            # Processes that create a database together crash, and two that log one case together log it twice.
            with _lock(lock_file):
                self._experiment_id = self._experiment_id or self._find_experiment()
                with self._left_out(what, is_missed=True):
                    act()
        except Exception as error:
            self._down = True
            later = (
                f"{cure(error)} The results are safe"
                if cure(error)
                else "The results are safe: `bench sync` logs them later"
            )
            self._warn_once("down", f"Cannot log to MLflow at {self.shown_uri} ({cause(error)}). {later}.")

    @contextmanager
    def _left_out(self, what: str, *, is_missed: bool) -> Iterator[None]:
        """Warn of a step that fails, and go on. It raises only if MLflow no longer answers at all."""
        try:
            yield
        except Exception as error:
            self._client.get_experiment(self._experiment_id)
            self._n_missed += is_missed
            advice = cure(error) or "Check that its artifact store can be written, and its server's log."
            self._warn_once(what, f"MLflow refused {what} ({cause(error)}). {advice}")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            warn(redact(message))

    def _open(self) -> Any:
        """The MLflow client, which is made at the first call."""
        if self._client is None:
            for name, value in _ENVIRONMENT_DEFAULTS.items():
                os.environ.setdefault(name, value)
            import mlflow
            import mlflow.store.db.utils

            for name in ("mlflow", "alembic", "urllib3"):
                logging.getLogger(name).setLevel(logging.CRITICAL)
            # The retries on a dead database take 100 s, and MLflow has no setting for them.
            mlflow.store.db.utils.MAX_RETRY_COUNT = 1
            os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
            self._client = mlflow.MlflowClient(self.uri)
        return self._client

    def _find_experiment(self) -> str:
        """The experiment's id. The experiment is created if it does not exist."""
        from mlflow.exceptions import MlflowException

        client = self._open()
        if client.get_experiment_by_name(self.experiment) is None:
            artifact_location = (self.database.parent / "mlruns").as_uri() if self.database else None
            try:
                client.create_experiment(self.experiment, artifact_location)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another process may have been quicker.
                    raise
        experiment = client.get_experiment_by_name(self.experiment)
        if experiment.lifecycle_stage == "deleted":
            raise InputError(f"the experiment {self.experiment} was deleted: restore it, or set mlflow.experiment")
        return str(experiment.experiment_id)


def _lock(path: Path | None) -> AbstractContextManager[object]:
    """A lock between processes, or none if there is no path or its folder is read-only."""
    return FileLock(path) if path and os.access(path.parent, os.W_OK) else nullcontext()


def cause(error: BaseException) -> str:
    """The innermost error's message, since MLflow wraps a refused connection in three others."""
    while not isinstance(error, InputError) and (inner := error.__cause__ or error.__context__):
        error = inner
    return explained(error)


def cure(error: BaseException) -> str:
    """A sentence, or nothing if waiting may be enough."""
    words = f"{error} {cause(error)} {getattr(error, 'error_code', '')}"
    return next((cure for pattern, cure in _CURES.items() if re.search(pattern, words)), "")
