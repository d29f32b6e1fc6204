"""What a learner's copy of a lesson is, judged by the text of its cells.

Outputs and metadata are left out, because running and saving a notebook changes them.
"""

import json
import re
from enum import Enum, auto
from hashlib import sha256
from pathlib import Path

# The fingerprint of each lesson in each release. tests/released/record.py adds to it.
RELEASES = Path(__file__).with_name("editions.json")
# The indented part depends on the address that tools/stamp.py was given.
ON_COLAB = re.compile(
    r'\A(# On Colab .*\nimport sys\n\nif "google\.colab" in sys\.modules:)(\n+    .*)+'
)


class Copy(Enum):
    CURRENT = auto()
    EDITED = auto()
    OLDER = auto()
    OLDER_AND_EDITED = auto()
    DAMAGED = auto()


def digest(cell_type: str, source: str) -> str:
    text = ON_COLAB.sub(r"\1", source.replace("\r\n", "\n"))
    return sha256(f"{cell_type}\n{text}".encode(errors="replace")).hexdigest()[:10]


def fingerprint(notebook: bytes) -> list[str]:
    """A digest of each cell. Empty ones do not count: running the last cell adds one."""
    cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(notebook)["cells"]]
    return [digest(cell_type, source) for cell_type, source in cells if source.strip()]


def released(name: str) -> list[list[str]]:
    releases = json.loads(RELEASES.read_bytes()).values()
    return [lessons[name].split() for lessons in releases if name in lessons]


def judge_copy(path: Path, current: bytes, editions: list[list[str]]) -> Copy:
    if not path.is_file():  # A folder or a broken link of that name is the learner's doing.
        return Copy.EDITED
    copy = path.read_bytes()
    try:
        theirs = fingerprint(copy)
    except (ValueError, KeyError, TypeError):
        # What never began as a notebook is some other file of the learner's.
        return Copy.DAMAGED if copy[:1] in (b"", b"\0", b"{") else Copy.EDITED
    ours = fingerprint(current)
    if theirs == ours:
        return Copy.CURRENT
    if theirs in editions:
        return Copy.OLDER
    # An edited copy comes from the edition that it differs from in the fewest cells.
    nearest = min([ours, *editions], key=lambda edition: len(set(edition) ^ set(theirs)))
    return Copy.EDITED if nearest == ours else Copy.OLDER_AND_EDITED
