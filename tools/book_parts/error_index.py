"""The book's page of error messages, from the catalogue that explain() reads."""

import re
import tomllib
from collections.abc import Iterator
from importlib.resources import files

from gradclinic.errors.catalogue import Entry, catalogue

OPENING = """# Error messages

These are the errors that `explain()` knows. Search this page for a few words of yours.

```{contents}
:local:
:backlinks: none
:class: error-list
```
"""


def literal(words: str) -> str:
    """Markdown for text in which only `backticks` mean anything, so that `__init__` stays whole."""
    return re.sub(r"(`[^`\n]+`)|([\\*_<>\[\]&#{}$`])", lambda m: m[1] or f"\\{m[2]}", words)


def section(entry: Entry) -> str:
    causes = "\n".join(f"1. {literal(cause)}" for cause in entry.causes)
    lesson = entry.lesson and f"\n**Lesson:** [](../notebooks/{entry.lesson}.ipynb)\n"
    return (
        f"({entry.key})=\n### {literal(entry.title)}\n\n{literal(entry.meaning)}\n\n"
        f"Likely causes:\n\n{causes}\n\n**Try:** {literal(entry.try_next)}\n{lesson}"
    )


def sections() -> Iterator[str]:
    """Each file of entries is a family, named by the first sentence of its opening comment."""
    entries = {entry.key: entry for entry in catalogue()}
    for family in sorted((files("gradclinic.errors") / "entries").iterdir(), key=str):
        if family.name.endswith(".toml"):
            text = family.read_text(encoding="utf-8")
            title = text.partition("\n")[0].removeprefix("# ").partition(". ")[0].rstrip(".")
            yield f"## {literal(title)}\n"
            yield from (section(entries[key]) for key in tomllib.loads(text))


def error_index() -> str:
    return "\n".join([OPENING, *sections()])
