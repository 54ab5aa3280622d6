"""Where a campaign lands, and which of its cases an earlier run there has dealt with."""

import itertools
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from bench.campaign.plan import Planned
from bench.contracts import InputError
from bench.redact import redact
from bench.results.folder import LAUNCHER_LOCK, CaseFolder, find_cases, read_all
from bench.results.schema import Result


class Folders:
    def __init__(self, cases: Sequence[Planned]) -> None:
        hydra, resume = cases[0].hydra, cases[0].case.settings.resume
        typed = {override.partition("=")[0].lstrip("+") for override in hydra.overrides.hydra}
        if "hydra.sweep.subdir" in typed:
            raise InputError("Cases are numbered, so hydra.sweep.subdir cannot be set. Each result names what varied.")
        if hydra.job.chdir:
            raise InputError("hydra.job.chdir would change what relative paths mean. Leave it off.")
        as_run = "hydra.run.dir" in typed and "hydra.sweep.dir" not in typed
        self.root = Path(str(hydra.run.dir if as_run else hydra.sweep.dir)).expanduser().absolute()
        self._chosen = as_run or "hydra.sweep.dir" in typed or (resume and self.root.is_dir())
        self._flat = as_run and len(cases) == 1
        self._resume = resume
        if resume and not self._chosen:
            raise InputError("resume=true needs the campaign to resume. Add hydra.sweep.dir=multirun/...")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder, and keep other launchers out of it."""
        try:
            self._create()
            lock = FileLock(self.root / LAUNCHER_LOCK)
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another campaign is running in {self.root}. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.root}: {error.strerror}. Set hydra.sweep.dir=... to another folder."
            ) from None
        try:
            self.earlier()  # Another campaign may have come and gone since this one was planned.
            self._chosen = self._resume = True  # Whatever is there from now on is its own.
            yield
        finally:
            lock.release()

    def earlier(self) -> dict[str, tuple[CaseFolder, Result]]:
        """By key, the cases that are there already."""
        below = find_cases([self.root]) if self._chosen and self.root.is_dir() else []
        own = [folder for folder in below if self.root.resolve() in (folder.path, folder.path.parent)]
        if own and not self._resume:
            raise InputError(
                f"{self.root} holds results already. Add resume=true to complete them, or choose another folder."
            )
        return {result.key: (folder, result) for folder, result in read_all(own).items()}

    def assign(self, cases: Sequence[Planned]) -> list[CaseFolder]:
        """Each case's earlier folder, or the next free number."""
        earlier = self.earlier()
        free = (path for number in itertools.count() if not (path := self.root / str(number)).exists())
        folders = []
        for planned in cases:
            if earlier:
                planned.result.campaign = next(iter(earlier.values()))[1].campaign
            if planned.result.key in earlier:
                folders.append(earlier[planned.result.key][0])
            else:
                folders.append(CaseFolder(self.root if self._flat and not earlier else next(free)))
        return folders

    def _create(self) -> None:
        stem = self.root
        while True:
            try:
                return self.root.mkdir(parents=True, exist_ok=self._chosen)
            except FileExistsError:
                if self._chosen:
                    raise
                self.root = stem.with_name(f"{stem.name}-{uuid.uuid4().hex[:4]}")  # Another began in the same second.


def begin(planned: Planned, folder: CaseFolder) -> None:
    """Hydra would save these two files itself, but with the credentials in them."""
    folder.begin(planned.result)
    (folder.path / ".hydra").mkdir(exist_ok=True)
    for name, content in {"config": planned.result.config, "overrides": planned.result.arguments}.items():
        text = yaml.safe_dump(redact(content), sort_keys=False, allow_unicode=True)
        (folder.path / ".hydra" / f"{name}.yaml").write_text(text, encoding="utf-8")
    if planned.ruled_out:
        folder.save(planned.result)
