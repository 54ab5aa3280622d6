"""The base class of every loader."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import ClassVar, Self

from bench.contracts import Epochs, Footprint, Request, Stored
from bench.loaders.snippets import adapter_script


class Loader(ABC):
    """A thin adapter over a library that reads batches.

    Write a frozen dataclass whose fields are the settings, set `formats`, and write `open`. The constructor runs while
    a campaign is being planned, so it does no I/O. Import the adapted library inside `open`, since it may be missing.

    Attributes
    ----------
    formats
        The stores that it reads, with the preferred one first.
    requires
        The distributions that it needs. Without them its cases are skipped, and with them their versions are recorded.
    extra
        The extra of loaderbench that installs those, if there is one.
    preload
        Modules to import once for the whole campaign. Any other import counts towards `open_seconds` in every trial.
    streams
        Whether it can read `paths` that are URLs.
    opens_atlas
        Whether it reads unlike files through an `Atlas`, made with `Stored.atlas`. Otherwise they are converted first.
    settling_seconds
        How long it takes to settle into its rate, if that is longer than `workload.warmup_seconds`.
    fresh_batches
        Whether each batch that it puts on a GPU has memory of its own. Only then is the next one fetched ahead.
    own_choices
        The settings that the library works out for itself. A printed script leaves them to it, unless they were given.
    changes_values
        Whether it changes the values on purpose, as by log1p. The audit then leaves them out, and the result says so.
    """

    formats: ClassVar[tuple[str, ...]]
    requires: ClassVar[tuple[str, ...]] = ()
    extra: ClassVar[str | None] = None
    preload: ClassVar[tuple[str, ...]] = ()
    streams: ClassVar[bool] = False
    opens_atlas: ClassVar[bool] = False
    settling_seconds: ClassVar[float] = 0
    fresh_batches: ClassVar[bool] = False
    own_choices: ClassVar[tuple[str, ...]] = ()
    changes_values: bool = False

    @abstractmethod
    def open(self, stored: Stored, request: Request) -> AbstractContextManager[Epochs]:
        """Set up, yield a function from an epoch's number to its batches, and tear down.

        To say what you chose once you saw the files, yield that function in an `Opened`.
        """

    def resolve(self, stored: Stored, request: Request) -> Self:
        """Return a copy with the automatic settings filled in, or raise `Unsupported`. By default nothing changes.

        This runs before any data is converted, so `stored` has no paths or categories yet.
        """
        return self

    def footprint(self, stored: Stored, request: Request) -> Footprint:
        """Estimate what one rank holds at once, so that settings that cannot fit are skipped. By default, nothing."""
        return Footprint()

    def job_methods(self, stored: Stored, request: Request) -> Mapping[str, str]:
        """The parts of a training job that `open` does, each with a few words on how. By default there are none.

        Of the others, the harness does `genes`, `where` and extras from `obs` after reading. The rest skip the case.
        """
        return {}

    def holds_dataset(self) -> bool:
        """Whether it reads the whole dataset into memory, and so has no rate out of core. By default it does not."""
        return False

    def snippet(self, stored: Stored, request: Request) -> str:
        """The script that `bench tune` prints for its winner. By default it opens this adapter, as a trial does.

        The script leaves the last batch in `x`, as a tensor on `request.device`. An override must call or print the
        code that `open` runs, so that the script cannot drift from what was measured.
        """
        return adapter_script(self, stored, request)

    def job_snippet(self, stored: Stored, request: Request) -> str | None:
        """As `snippet`, for a request with a training job. With None, the script opens this adapter as a trial does."""
        return None
