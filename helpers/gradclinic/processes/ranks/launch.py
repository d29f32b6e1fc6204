"""The notebook's side: it keeps one supervisor for as long as we live."""

import atexit
import os
import pickle
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from gradclinic.internals.notebook import cells_to_send
from gradclinic.processes.child import contained, process_group
from gradclinic.processes.pickling import pickled
from gradclinic.processes.ranks.messages import CANNOT_TRAVEL, Job, Rank, RankTask
from gradclinic.processes.ranks.transport import why_ranks_cannot_connect

POLL_SECONDS = 0.01
START_METHOD = "fork" if sys.platform == "linux" else "spawn"  # Forking is only safe there.
ONE_CPU_THREAD = {
    **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"),
    "CUDA_VISIBLE_DEVICES": "",
}
# A rank is killed, so it must hold no output back. Spawned ranks would not inherit `python -u`.
PRINT_AT_ONCE = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
SERVE = """import sys
sys.path[:] = sys.argv[1:]
from gradclinic.processes.ranks.supervisor import serve
serve()"""


def run_ranks(task: RankTask, ranks: int, timeout: float, limit: float) -> list[Rank]:
    """Run a copy of `task` in each of `ranks` new processes, and say what each did."""
    if reason := why_ranks_cannot_connect():
        advice = "Try a newer torch, or Linux: WSL, Binder or Colab"
        return [Rank("not run", error=f"No process started: {reason}. {advice}.")] * ranks
    try:
        packed = pickled(task)
    except Exception as error:
        raise TypeError(
            f"The function, an argument or a global that it uses cannot be copied to another "
            f"process ({error}). Make that object inside the function."
        ) from None
    environment = os.environ | ONE_CPU_THREAD
    with _lock, TemporaryDirectory(ignore_cleanup_errors=True) as folder, process_group() as group:
        surroundings = cells_to_send(), list(map(str, sys.path)), os.getcwd(), environment
        job = Job(packed, type(task), ranks, timeout, limit, START_METHOD, group, *surroundings)
        results = supervisor.run(job, Path(folder))
    for rank in results:
        _unpack_value(rank)
    return results


def _unpack_value(rank: Rank) -> None:
    packed, rank.value = rank.value, None
    try:
        rank.value = packed and pickle.loads(packed)
    except Exception as error:  # A DDP model packs, but needs its process group to unpack.
        what = f"it cannot be rebuilt in this one, where that raises {type(error).__name__}"
        rank.ending, rank.error = "raised", f"TypeError: {CANNOT_TRAVEL.format(what)}"


class SupervisorHandle:
    """Our handle on the process in supervisor.py."""

    def __init__(self) -> None:
        self._process: Any = None
        self._cleanup = ExitStack()

    def run(self, job: Job, folder: Path) -> list[Rank]:
        (folder / "job").write_bytes(pickle.dumps(job))
        try:
            if self._process is None or self._process.poll() is not None:
                self._start(job)
            with suppress(BrokenPipeError):
                self._process.stdin.write(f"{folder}\n".encode())
            self._wait_for(folder / "ranks")
        except BaseException:  # An interrupt above all.
            self.stop()
            raise
        return pickle.loads((folder / "ranks").read_bytes())

    def _wait_for(self, result: Path) -> None:
        """In short sleeps, because an interrupt does not always end a read from a pipe."""
        while not result.exists():
            if self._process.poll() is not None:
                self._log.seek(0)
                said = self._log.read().decode(errors="replace")[-2000:] or "Is memory full?"
                raise RuntimeError(f"The process that starts the ranks has ended. {said}")
            time.sleep(POLL_SECONDS)

    def _start(self, job: Job) -> None:
        self.stop()
        self._log = self._cleanup.enter_context(TemporaryFile())  # noqa: SIM115
        command = [sys.executable, "-X", "utf8", "-c", SERVE, *job.path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": self._log}
        started = contained(command, env=job.environment | PRINT_AT_ONCE, bufsize=0, **pipes)
        self._process = self._cleanup.enter_context(started)
        self._cleanup.callback(self._process.stdin.close)

    def stop(self) -> None:
        self._process = None
        self._cleanup.close()


supervisor, _lock = SupervisorHandle(), threading.Lock()
atexit.register(supervisor.stop)
