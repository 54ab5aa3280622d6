"""Functions and classes of the user's that a setting names. Only a trial imports them, since they may need torch."""

import importlib.machinery
import importlib.util
import pkgutil
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from bench.cells.errors import InputError, one_line

type Named = str | dict[str, Any]  # Such as "train.make_step", or a section with that as its `_target_`.

_NOT_THE_USERS = (str(Path(__file__).parents[1]), "<frozen ", pkgutil.__file__, importlib.__file__)


class UserCodeFailed(InputError):
    """The message says what raised, and ends with the user's own part of the traceback."""

    @classmethod
    def of(cls, what: str, error: BaseException, cure: str = "") -> Self:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        lines = [f"{what} raised {one_line(error)}\n", *traceback.format_list(own), cure]
        return cls("".join(lines).rstrip())


@dataclass(frozen=True)
class UserCall:
    """What `setting` names, and the further keywords that its section gives."""

    setting: str
    name: str
    keywords: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, setting: str, named: Named, built_in: Mapping[str, str] | None = None) -> Self:
        """`built_in` has short names that stand for full ones."""
        keywords = dict(named) if isinstance(named, dict) else {"_target_": named}
        keywords.pop("_partial_", None)  # It is called later in any case.
        if "_target_" not in keywords:
            raise InputError(f"{setting} has arguments and no function. Add {setting}=my_module.my_function.")
        name = str(keywords.pop("_target_"))
        name = (built_in or {}).get(name, name)
        parts = name.split(".")
        if len(parts) < 2 or parts[-1] == "py" or not all(part.isidentifier() for part in parts):
            others = f" Built in: {', '.join(built_in)}." if built_in else ""
            raise InputError(f"{setting}={name}: write module.name, such as train.make for `make` in train.py.{others}")
        for key, value in keywords.items():
            if isinstance(value, dict) and "_target_" in value:
                raise InputError(f"{setting}.{key} has a _target_. Give plain values, and build objects in {name}.")
        return cls(setting, name, keywords)

    def check_module_exists(self) -> None:
        """Look in the working folder and on Python's path, without running anything."""
        module = self.name.partition(".")[0]
        in_folder = importlib.machinery.PathFinder.find_spec(module, [str(Path.cwd())])
        if not in_folder and not importlib.util.find_spec(module):
            raise InputError(
                f"{self.setting}={self.name}: there is no {module}.py here. "
                "Run the command in its folder, or add that folder to PYTHONPATH."
            )

    def load(self) -> Any:
        cure = "A script must keep its training under `if __name__ == '__main__':`, so that it can be imported."
        try:
            return pkgutil.resolve_name(self.name)
        except SystemExit as error:  # Such as from argparse.
            raise UserCodeFailed.of(f"Importing {self.name}", error, cure) from error
        except Exception as error:
            raise UserCodeFailed.of(f"Importing {self.name}", error) from error

    def call(self, **given: Any) -> Any:
        function = self.load()
        keywords = {**given, **self.keywords}
        try:
            return function(**keywords)
        except Exception as error:
            was_entered = error.__traceback__ and error.__traceback__.tb_next
            cure = "" if was_entered else f"It is called with these keywords: {', '.join(keywords) or 'none'}."
            raise UserCodeFailed.of(self.name, error, cure) from error
