import re

import pytest
from torch.utils.data import DistributedSampler

from gradclinic.processes.ranks import launch


@pytest.fixture(scope="module", autouse=True)
def leave_no_supervisor():
    yield
    launch.supervisor.stop()


def test_the_hang_is_placed_in_the_cells_and_drawn(lesson):
    stuck = lesson["stuck"]
    assert stuck[0].line.startswith("cell ") and "model(images[-300:])" in stuck[0].line
    assert stuck[1].line.endswith("dist.barrier()")
    assert "DDP copies buffers: broadcast of 64 float32 | barrier" in stuck.lanes().text
    purposes = {each.purpose for each in stuck[0].collectives}
    assert {"DDP wraps the model", "DDP averages gradients", "DDP groups the weights"} < purposes
    assert "earlier collectives" not in stuck.lanes().text  # A single row is never folded.
    assert "collective 10" in stuck.lanes().caption  # The prose speaks of the tenth.
    assert lesson.run("dist.default_pg_timeout").total_seconds() == 30 * 60


def test_the_profiler_lists_the_wrappers_collectives(lesson):
    lists = re.findall(r"^model.* (\[.*\])$", lesson.output, re.MULTILINE)
    assert lists == ["[]", "['gloo:broadcast']", "['gloo:broadcast', 'gloo:all_reduce']"]


def test_the_debug_levels_name_the_unused_weights_and_the_mismatch(lesson):
    names = re.search("Parameters which did not receive grad.*", lesson["refused"][0].error)[0]
    assert "spare.weight" in names and "spare.bias" in names
    assert re.search("Detected mismatch.*\nOpType=BROADCAST\nOpType=ALLREDUCE", lesson.output)


def test_metrics_in_another_order_are_added_to_each_other(lesson):
    assert "loss 32 (should be 4), correct 32 (should be 60)" in lesson.output


def test_the_drifted_replicas_both_look_fine(lesson):
    first, second = (rank.output for rank in lesson["drifted"])
    assert first.split()[-1] != second.split()[-1]
    assert all(int(said.split()[1].strip("%,")) > 75 for said in (first, second))


def test_an_unused_weight_is_named_and_a_hidden_cut_is_found(lesson):
    (finding,) = lesson["refused"].findings
    assert finding.kind == "rank-mismatch" and "spare.weight" in finding.summary
    assert [each.kind for each in lesson["hidden"].findings] == ["graph-cut"]
    assert "finished reduction" in lesson.run("on_ranks(wrapped, Cut, False)")[0].error


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"validate_through": "model"}, "rank 0 calls broadcast of 64 float32, rank 1 calls barr"),
        ({"validate_through": "model", "buffer": False}, "2 of 2 ranks match"),
        ({"extra_batch": True}, "rank 0 calls broadcast of 64 float32, rank 1 calls barrier"),
        ({"extra_batch": True, "buffer": False}, "rank 0 calls all_reduce of 2,410 float32"),
        ({"extra_batch": True, "train_through": "model.module"}, "0 of 2 ranks match"),
    ],
)
def test_the_things_to_try(lesson, settings, words):
    assert words in str(lesson.playground("try_out").run(**settings))


HEALTHY = """
def healthy(rank):
    model = DDP(Net())
    train(model, share(rank))
    accuracy(model)
    return sum(weight.abs().sum() for weight in model.parameters()).item()

on_ranks(healthy).values
"""


def test_every_rank_can_validate_and_their_checksums_agree(lesson):
    first, second = lesson.run(HEALTHY)
    assert first == second


IN_DETAIL = """
def in_detail(rank, level):
    dist.set_debug_level(level)
    DDP(Net(), process_group=dist.new_group())

[on_ranks(in_detail, level) for level in (dist.DebugLevel.INFO, dist.DebugLevel.DETAIL)]
"""


def test_the_level_detail_crashes_ddp_on_gloo(lesson):
    """When torch repairs this, the lesson's warning should say so."""
    at_info, at_detail = lesson.run(IN_DETAIL)
    assert at_info.endings == ["returned", "returned"] and "SIGSEGV" in str(at_detail)


SKIPPING = """
def skipping(rank, together):
    model = DDP(nn.Linear(64, 10))
    for number, (x, y) in enumerate(share(rank)):
        loss = F.cross_entropy(model(x), y)
        skip = torch.tensor(int(rank == 1 and number == 0))
        if together:
            dist.all_reduce(skip)
        if not skip:
            loss.backward()
    dist.barrier()

[on_ranks(skipping, together).endings for together in (False, True)]
"""


def test_a_skipped_batch_hangs_unless_every_rank_skips_it(lesson):
    assert lesson.run(SKIPPING) == [["hung", "hung"], ["returned", "returned"]]


def test_the_sampler_gives_every_rank_as_many_samples():
    shares = [list(DistributedSampler(range(5), num_replicas=2, rank=rank)) for rank in (0, 1)]
    assert [len(share) for share in shares] == [3, 3]


LOG = """
def mean_loss(rank, loss):
    total = {total}
    {collective}
    return {result}
"""
PIECES = """
def accumulate(model, pieces):
    {before}
    for number, (x, y) in enumerate(pieces, 1):
        with model.no_sync() if {quiet} else torch.enable_grad():
            (F.cross_entropy({through}(x), y) / {by}).backward()
    {after}
"""
FAIR = """
def fair_loss(scores, y):
    counts = [None, None]
    dist.all_gather_object(counts, len(y))
    return F.cross_entropy(scores, y) * {}
"""
BY_HAND = """flat = torch.cat([w.grad.flatten() for w in model.parameters()]); dist.all_reduce(flat)
    for w, part in zip(model.parameters(), flat.split([15, 3])): w.grad = part.view_as(w) / 2"""


def log(
    total="loss.detach().clone()",
    collective="dist.all_reduce(total)",
    result="total.item() / 2 if rank == 0 else None",
):
    return "13-log", LOG.format(**locals())


def pieces(before="", quiet="number < len(pieces)", through="model", by="len(pieces)", after=""):
    return "13-accumulate", PIECES.format(**locals())


def fair(factor):
    return "13-fair", FAIR.format(factor)


WRONG = [
    (log(collective="if rank == 0: dist.all_reduce(total)"), "It hangs"),
    (log(collective=""), "should return 2.5, not 0.5"),
    (log(collective="total = torch.tensor(5.0)"), "should return 1.75"),
    (log(total="loss.detach()"), "has changed the loss"),
    (log(result="total.item() / 2"), "Only rank 0"),
    (pieces(through="model.module"), "No `all_reduce`"),
    (pieces(quiet=True), "No `all_reduce`"),
    (pieces(quiet=False), "took 3 all_reduces"),
    (pieces(quiet="number > 1"), "after the last piece"),
    (pieces(by=1), "each loss divided"),
    (pieces(before="pieces = [[torch.cat(each) for each in zip(*pieces)]]"), "several pieces"),
    (fair(1), "have 19 and 5 images"),
    (fair("len(y) / sum(counts)"), "have 19 and 5 images"),
    (fair("len(y) / 12"), "have 3 and 11 images"),
]
RIGHT = [
    log(total="loss / 2", collective="dist.reduce(total, 0)", result="None if rank else total"),
    log(
        total="[0, 0]",
        collective="dist.all_gather_object(total, loss.item())",
        result="None if rank else sum(total) / len(total)",
    ),
    pieces(),
    pieces(through="model.module", after=BY_HAND),
    fair("len(y) * len(counts) / sum(counts)"),
]
