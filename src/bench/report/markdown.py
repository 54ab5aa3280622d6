"""Text and tables as Markdown, in which a user's words stay words."""

import re
from collections.abc import Sequence

from bench.report.tables import Table

# An underscore inside a word, as in chunk_size, means nothing in Markdown.
_SYNTAX = re.compile(r"([\\`*\[\]<>|&~#$]|(?<!\w)_|_(?!\w))")


def markdown_table(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escape_markdown, cells))} |"

    alignments = ["--:" if index in table.numbers else "---" for index in range(len(table.columns))]
    return "\n".join(map(line, [table.columns, alignments, *table.texts]))


def escape_markdown(words: str) -> str:
    """The words on one line, with nothing in them that Markdown would read as markup."""
    return _SYNTAX.sub(r"\\\1", " ".join(words.split()))
