"""The process that makes ranks, hears from them, and decides when they hang.

Gloo's own timeout cannot tell a hang from a slow rank, and on a busy machine every rank is slow.
So it stays long, and a hang is when no rank is left that could end the wait.
"""

import gc
import multiprocessing
import pickle
import sys
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from gradclinic.processes.child import MAX_OUTPUT_BYTES, ChildResult
from gradclinic.processes.ranks.messages import MAX_COLLECTIVES, Job, Rank
from gradclinic.processes.ranks.rank import PULSE_SECONDS, run_rank

LAST_WORDS_SECONDS = 10


def serve() -> None:
    """For each folder named on standard input, run the job in it, and leave the result there."""
    is_warm = False
    for line in sys.stdin:
        folder = Path(line.removesuffix("\n"))
        job = pickle.loads((folder / "job").read_bytes())
        if not is_warm:
            job.task_class.warm_up()
            gc.freeze()  # Collecting these objects in a rank would copy the pages that they share.
            is_warm = True
        draft = folder / "draft"  # The notebook must not find half a result.
        draft.write_bytes(pickle.dumps(supervise(job, folder)))
        draft.rename(folder / "ranks")


class RankProcess:
    def __init__(self, number: int, job: Job, folder: Path) -> None:
        context: Any = multiprocessing.get_context(job.start_method)
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=run_rank, args=(number, job, folder, theirs))
        self.process.start()
        theirs.close()
        self.rank, self.output = Rank(), folder / f"output{number}"
        self.calls = 0
        self.latest = ""  # the signature of its latest collective
        self.still_for = 0.0  # counted in its own pulses, so that a starved rank does not age

    def listen(self) -> None:
        code = self.process.exitcode  # First, so that we hear all that it said before it died.
        with suppress(EOFError, OSError):
            if self.connection.poll():
                return self._hear(*self.connection.recv())
        if self.rank.ending is None and code is not None:
            self.rank.ending = "crashed"
            self.rank.error = f"The process ended: {ChildResult(code, '', '', False).ending}."

    def _hear(self, subject: str, content: Any) -> None:
        if subject == "waiting":
            self.still_for = self.still_for + PULSE_SECONDS if content else 0
        elif subject == "ended":
            vars(self.rank).update(content)
        else:
            self.calls += 1
            self.latest = content.signature if content else f"aside by {self.process.pid}"
            if content and len(self.rank.collectives) < MAX_COLLECTIVES:
                self.rank.collectives.append(content)

    @property
    def printed(self) -> int:
        return self.output.stat().st_size if self.output.exists() else 0


def supervise(job: Job, folder: Path) -> list[Rank]:
    children = [RankProcess(number, job, folder) for number in range(job.ranks)]
    deadline, verdict = time.monotonic() + job.limit, None
    while running := _listen(children):
        if verdict is None:
            if verdict := _reason_to_stop(children, job, deadline):
                deadline = time.monotonic() + LAST_WORDS_SECONDS
                for child in running:
                    with suppress(OSError):  # It has just died.
                        child.connection.send(verdict)
        elif time.monotonic() > deadline:
            for child in running:
                vars(child.rank).update(verdict)
    for child in children:
        child.process.kill()
    for child in children:
        child.process.join()
        child.connection.close()
        if child.printed:
            with child.output.open(encoding="utf-8", errors="replace") as file:
                child.rank.output = file.read(MAX_OUTPUT_BYTES).rstrip()
    return [child.rank for child in children]


def _listen(children: list[RankProcess]) -> list[RankProcess]:
    """Hear what has been said, and return those that have not ended."""
    wait([child.connection for child in children if child.rank.ending != "crashed"], PULSE_SECONDS)
    before = [(child.calls, child.rank.ending) for child in children]
    for child in children:
        child.listen()
    if before != [(child.calls, child.rank.ending) for child in children]:
        for child in children:  # Each gets the whole timeout to answer this news.
            child.still_for = 0
    return [child for child in children if child.rank.ending is None]


def _reason_to_stop(
    children: list[RankProcess], job: Job, deadline: float
) -> dict[str, str] | None:
    all_wait = all(child.rank.ending or child.still_for >= job.timeout for child in children)
    # If all have made the same call, it is only slow.
    if all_wait and len({(child.calls, child.latest) for child in children}) > 1:
        return {"ending": "hung", "error": f"No rank could continue for {job.timeout:g} s."}
    if time.monotonic() > deadline:
        return {"ending": "stopped", "error": f"Still running at limit={job.limit:g} seconds."}
    if any(child.printed > MAX_OUTPUT_BYTES for child in children):
        return {"ending": "stopped", "error": f"A rank printed over {MAX_OUTPUT_BYTES:,} bytes."}
    return None
