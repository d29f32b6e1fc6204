"""on_ranks() with real processes. No test here depends on how fast they are."""

import _thread
import ipaddress
import os
import runpy
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import cloudpickle
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from gradclinic.course import on_ranks
from gradclinic.processes.ranks import launch

PROGRAMS = runpy.run_path(str(Path(__file__).parents[1] / "checks/programs/rank_mismatch.py"))
SLEEP = [sys.executable, "-c", "import time; time.sleep(600)"]


@pytest.fixture(scope="module", autouse=True)
def send_this_file_by_value():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])
    launch.supervisor.stop()


def eventually(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def add_up(rank):
    number = torch.tensor(rank + 1)
    dist.all_reduce(number)
    return number.item()


def test_each_rank_has_its_value_output_seed_and_arguments():
    def greet(rank, word):
        print(word, rank, end="")
        os.write(2, b"!")
        return add_up(rank), torch.initial_seed(), os.environ["RANK"]

    run = on_ranks(greet, "<b>é", ranks=3)
    assert run.values == [(6, n, str(n)) for n in range(3)]
    assert [rank.output for rank in run] == [f"<b>é {n}!" for n in range(3)]
    assert "&lt;b&gt;é 2" in run._repr_html_()
    assert run.lanes().caption == "The ranks called 1 collective, of the same kind and size."


def test_a_hang_ends_with_each_line_and_a_picture():
    def disagree(rank):
        dist.barrier()
        if rank == 0:
            dist.broadcast(torch.ones(3), 0)
        dist.barrier()

    run = on_ranks(disagree, timeout=0.2)
    assert run.endings == ["hung", "hung"]
    assert run[0].line.endswith("dist.broadcast(torch.ones(3), 0)")
    assert "collective 2: rank 0 calls broadcast of 3 float32, rank 1 calls barrier" in str(run)
    assert "data:image/png" in run._repr_html_()
    with pytest.raises(RuntimeError, match="Not every rank returned"):
        run.values  # noqa: B018


def test_a_slow_rank_is_not_a_hang():
    def dawdle(rank):
        time.sleep(0.7 * rank)
        return add_up(rank)

    assert on_ranks(dawdle, timeout=0.1).values == [3, 3]


def test_an_error_on_one_rank_is_shown_beside_the_hang_that_it_causes():
    def fail(rank):
        return add_up(1 // rank)

    run = on_ranks(fail, timeout=0.2)
    assert run.endings == ["raised", "hung"] and run[0].error.startswith("ZeroDivisionError")
    assert run[0].line.endswith("return add_up(1 // rank)") and "rank 0 makes no call" in str(run)


def test_ranks_that_both_receive_hang():
    run = on_ranks(lambda rank: dist.recv(torch.ones(1), 1 - rank), timeout=0.2)
    assert run.endings == ["hung", "hung"]


def test_gloo_has_its_own_words_for_a_timeout():
    def wait_alone(rank):
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=0.1)
        if rank == 0:
            dist.group.WORLD.allreduce([torch.ones(1)], options).wait()

    assert "Timed out waiting 100ms for" in on_ranks(wait_alone, timeout=200)[0].error


def test_every_collective_is_seen_and_gives_its_own_result():
    def all_sorts(rank):
        mine, both = torch.tensor([rank + 1.0]), [torch.zeros(1), torch.zeros(1)]
        dist.all_gather(both, mine)
        dist.gather(mine, both if rank == 0 else None)
        dist.scatter(mine, both[::-1] if rank == 0 else None)
        dist.all_to_all_single(swapped := torch.zeros(2), torch.cat(both) * (rank + 1))
        dist.all_reduce(mine, dist.ReduceOp.MAX)
        dist.reduce(mine.clone(), 0)
        dist.send(mine * 5, 1) if rank == 0 else dist.recv(mine, 0)
        return mine.item(), swapped.tolist()

    run = on_ranks(all_sorts)
    assert run.values == [(2, [1, 2]), (10, [2, 4])]
    names = ["all_gather", "gather", "scatter", "all_to_all", "all_reduce", "reduce"]
    assert [each.name for each in run[1].collectives] == names
    assert "same kind and size" in run.lanes().caption


def test_equal_calls_from_different_lines_are_doubted():
    def crossed(rank):
        if rank == 0:
            dist.all_reduce(torch.ones(1))
        else:
            dist.all_reduce(torch.zeros(1))

    assert "different lines" in on_ranks(crossed).lanes().caption


def test_recording_lanes_leaves_the_version_counter_alone():
    def overwrite(rank):
        model = DDP(nn.Linear(2, 2))
        loss = model(torch.ones(2, requires_grad=True)).sum()
        loss.backward(retain_graph=True)
        torch.optim.SGD(model.parameters(), 0.1, foreach=True).step()
        loss.backward()

    run = on_ranks(overwrite)
    assert "modified by an inplace operation" in run[0].error
    assert [finding.kind for finding in run.findings] == ["inplace-write"]


def test_nothing_listens_beyond_loopback(monkeypatch):
    def listening(rank):
        dist.barrier(dist.new_group())
        both = psutil.Process(), psutil.Process().parent()
        # Colab's psutil has only the older name.
        sockets = getattr(psutil.Process, "net_connections", None) or psutil.Process.connections
        return [each.laddr.ip for process in both for each in sockets(process, "inet")]

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-card")
    for addresses in on_ranks(listening).values:
        assert addresses and all(ipaddress.ip_address(each).is_loopback for each in addresses)


def test_an_abort_leaves_no_process_and_the_next_run_works():
    def abort(rank):
        print(os.getpid(), subprocess.Popen(SLEEP).pid)
        dist.barrier()
        dist.all_reduce(torch.ones(1 if rank == 0 else 1000))

    run = on_ranks(abort)
    assert run[0].ending == "crashed" and "SIGABRT" in run[0].error
    assert "op.preamble.length <= op.nbytes" in run[0].output
    assert "rank 0 calls all_reduce of 1 float32" in run.lanes().caption
    pids = [int(pid) for rank in run for pid in rank.output.split()[:2]]
    eventually(lambda: all(map(is_gone, pids)))
    assert on_ranks(add_up).values == [3, 3]


def test_the_limit_stops_an_endless_rank():
    run = on_ranks(lambda rank: time.sleep(600), limit=0.3)
    assert run.endings == ["stopped", "stopped"] and "limit=0.3" in str(run)


def test_a_result_that_cannot_travel_is_named():
    assert "cannot leave its process" in on_ranks(lambda rank: threading.Lock())[0].error


def test_a_ddp_model_cannot_travel_and_the_advice_works():
    def wrap(rank):
        print("trained")
        model = DDP(nn.Linear(2, 2))
        return model.module if rank else {"best": model}

    wrapped, plain = on_ranks(wrap)
    assert (wrapped.ending, wrapped.value, wrapped.output) == ("raised", None, "trained")
    assert "cannot leave its process" in wrapped.error and "`model.module`" in wrapped.error
    assert plain.ending == "returned" and plain.value.weight.shape == (2, 2)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ([3], {}, "without calling it"),
        ([lambda: 0], {}, "must take the rank"),
        ([lambda rank, lock: 0, threading.Lock()], {}, "cannot be copied"),
        ([add_up], {"ranks": 0}, "from 1 to 8"),
        ([add_up], {"timeout": float("nan")}, "timeout must be"),
        ([add_up], {"limit": "1"}, "limit must be"),
    ],
)
def test_a_bad_request_is_refused(arguments, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        on_ranks(*arguments, **options)


def test_only_the_rank_that_made_a_nan_names_a_line():
    def poison(rank):
        model = DDP(nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            optimizer.zero_grad()
            size = model(torch.randn(4, 3)).abs()
            loss = (size * (0 if (rank, step) == (1, 2) else 1)).sqrt().mean()
            loss.backward()
            optimizer.step()

    (innocent,), (guilty,) = (rank.findings for rank in on_ranks(poison))
    assert innocent.kind == guilty.kind == "nonfinite"
    assert "received from another rank" in innocent.summary
    assert "another rank" not in guilty.summary and ".sqrt()" in guilty.story[0].code


def test_rank_mismatch_is_reported_exactly_when_real_replicas_drift():
    def try_all(rank, programs):
        from gradclinic import watch

        results = {}
        for name, program in programs.items():
            model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
            for weight in model.parameters():
                dist.broadcast(weight.detach(), 0)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            with suppress(RuntimeError), watch() as report:
                program(model, optimizer, torch.randn(16, 4), torch.randn(16, 1))
            kinds = [each.kind for each in report.findings + report.cautions]
            results[name] = "rank-mismatch" in kinds, [w.tolist() for w in model.parameters()]
        return results

    names = [name for name in PROGRAMS if name.startswith(("broken_", "cautioned_", "healthy_"))]
    names.remove("healthy_model_that_was_never_wrapped")
    first, second = on_ranks(try_all, {name: PROGRAMS[name] for name in names}).values
    for name in names:
        drifts = first[name][1] != second[name][1]
        assert first[name][0] == second[name][0] == drifts == (not name.startswith("healthy")), name


def test_without_fork_as_on_macos_and_windows(monkeypatch):
    def talk(rank):
        print("λ", add_up(rank), end=" ")
        print("unfinished line", end="", file=sys.stderr)
        if rank == 0:
            dist.barrier()

    launch.supervisor.stop()  # The next one starts in the environment below.
    monkeypatch.setattr(launch, "START_METHOD", "spawn")
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    run = on_ranks(talk, timeout=0.2)
    assert run.endings == ["hung", "returned"]
    assert [rank.output for rank in run] == ["λ 3 unfinished line"] * 2


def sleep_in(rank, folder):
    pids = os.getppid(), os.getpid(), subprocess.Popen(SLEEP).pid
    for pid in pids:
        Path(folder, f"{rank} {pid}").touch()
    time.sleep(20)
    Path(folder, "left to run").touch()
    time.sleep(600)


def pids_in(folder):
    eventually(lambda: len(os.listdir(folder)) == 6)
    return [int(name.split()[1]) for name in os.listdir(folder)]


def test_an_interrupt_leaves_no_process_and_the_next_run_works(tmp_path):
    """As on Windows, this interrupt wakes no call that is blocked. Python must come and look."""

    def interrupt():
        pids_in(tmp_path)
        _thread.interrupt_main()

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        on_ranks(sleep_in, tmp_path, limit=60)
    assert not (tmp_path / "left to run").exists()
    eventually(lambda: all(map(is_gone, pids_in(tmp_path))))
    assert on_ranks(add_up).values == [3, 3]


def test_killing_the_kernel_leaves_no_process(tmp_path):
    program = "import pickle, sys; from gradclinic.course import on_ranks\n"
    program += "on_ranks(*pickle.load(sys.stdin.buffer))"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as kernel:
        try:
            kernel.stdin.write(cloudpickle.dumps((sleep_in, tmp_path)))
            kernel.stdin.close()
            pids = pids_in(tmp_path)
            pids += [each.pid for each in psutil.Process(kernel.pid).children(recursive=True)]
        finally:
            kernel.kill()
    eventually(lambda: all(map(is_gone, pids)))
