import json
import linecache
import multiprocessing
import pickle
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from gradclinic import explain, watch
from gradclinic.course import replay_cache_bug
from gradclinic.inspecting.literals import without_literals
from gradclinic.internals import probes
from gradclinic.views.style import HEALTHY
from gradclinic.watching.checks import CHECKS
from gradclinic.watching.report.sharing import shareable, without_folders


def step_too_early():
    decoder = nn.Conv2d(16, 1, 3)
    optimizer = torch.optim.Adam(decoder.parameters())
    with pytest.raises(RuntimeError) as caught, watch() as report:
        out = decoder(torch.ones(1, 16, 3, 3, requires_grad=True))
        out.sum().backward(retain_graph=True)
        optimizer.step()
        out.mean().backward()
    return report, caught.value


def test_a_finding_has_the_name_the_lines_and_both_versions():
    report, error = step_too_early()
    (finding,) = report.findings
    assert finding.summary.startswith("decoder.weight [1, 16, 3, 3] was overwritten")
    story = [
        (line.role, line.code[:16], line.detail) for line in finding.story if line.role[0] != " "
    ]
    assert story == [
        ("saved", "out = decoder(to", "version 1, for ConvolutionBackward0"),
        ("written", "optimizer.step()", "version 2"),
        ("needed", "out.mean().backw", ""),
    ]
    assert linecache.getline(finding.file, finding.line).strip() == "optimizer.step()"
    assert error.__notes__ == [str(report)] and "gradclinic" not in str(error)
    assert pickle.loads(pickle.dumps(finding)) == finding


def test_a_write_inside_a_library_shows_both_lines():
    layer = nn.Linear(2, 2)
    with suppress(RuntimeError), watch() as report:
        loss = layer(torch.ones(2, requires_grad=True)).sum()
        layer.load_state_dict(layer.state_dict())
        loss.backward()
    written, inside = report.findings[0].story[1:3]
    assert written.code.startswith("layer.load_state_dict") and "copy_" in inside.code
    assert inside.place.startswith("torch/nn/modules/module.py, line")


def test_json_format_one():
    content = json.loads(step_too_early()[0].to_json())
    assert content.keys() >= {"format", "findings", "blind_spots", "complete", "watched"}
    assert (content["format"], content["complete"], content["watched"]["steps"]) == (1, True, 1)
    (finding,) = content["findings"]
    assert finding.keys() >= {
        "kind",
        "file",
        "line",
        "summary",
        "fix",
        "no_help",
        "lesson",
        "story",
    }
    assert finding["story"][0].keys() == {"role", "place", "code", "detail"}


def test_a_clean_report_says_what_was_seen():
    with watch() as report:
        torch.ones(1, requires_grad=True).exp().backward()
    assert report.chart().as_text() in str(report) and "1 backward call" in str(report)
    assert report.picture() is None


def update_by_hand():
    w = torch.ones(2, requires_grad=True)
    w.exp().sum().backward()
    w.data -= w.grad


def on_a_thread():
    update_by_hand()
    (thread := threading.Thread(target=update_by_hand)).start()
    thread.join()


def in_a_process():
    update_by_hand()
    (process := multiprocessing.get_context("spawn").Process(target=int)).start()
    process.join()


def compiled():
    torch.compile(torch.sin, backend="eager")(torch.ones(2, requires_grad=True)).sum().backward()


def functional():
    torch.func.grad(torch.sum)(torch.ones(2))


@pytest.mark.parametrize("program", [on_a_thread, in_a_process, compiled, functional, int])
def test_the_headline_says_when_training_may_have_run_unseen(program):
    with watch() as report:
        program()
    assert str(report).startswith("gradclinic: training may have run unseen")
    assert "no findings" not in str(report) and "Not seen: " in str(report)
    assert json.loads(report.to_json())["unseen_training"] and HEALTHY not in report._repr_html_()


def test_threads_and_workers_that_only_load_data_hide_no_training():
    with watch(eager=True) as report:
        (thread := threading.Thread(target=torch.ones, args=[2])).start()
        thread.join()
        for _ in torch.utils.data.DataLoader(torch.ones(1, 2), num_workers=1):
            compiled()
            functional()
    assert str(report).startswith("gradclinic: no findings") and HEALTHY in report._repr_html_()
    assert json.loads(report.to_json())["unseen_training"] is False


def test_an_unrelated_error_is_left_alone_and_not_called_healthy():
    with pytest.raises(KeyError) as caught, watch() as report:
        {}["nan"]
    assert not hasattr(caught.value, "__notes__") and "no findings" not in str(report)


def test_a_known_error_with_no_finding_gets_the_catalogues_entry():
    with pytest.raises(RuntimeError) as caught, watch() as report:
        torch.ones(2, requires_grad=True).exp().backward()
    entry = explain(str(caught.value))[0]
    assert report.findings == [] and json.loads(report.to_json())["explained_as"] == [entry.key]
    assert entry.key in caught.value.__notes__[0] and "Likely causes" in report._repr_html_()


def test_findings_can_be_read_while_watching():
    with watch() as report:
        out = torch.ones(1, requires_grad=True).exp()
        out.data += 1
        assert report.findings == []
        out.backward()
        assert [finding.kind for finding in report.findings] == ["silent-write"]


def test_every_kind_names_a_lesson_that_exists():
    lessons = {path.stem for path in (Path(__file__).parents[1] / "notebooks").glob("*.ipynb")}
    assert {check.lesson for check in CHECKS} <= lessons


def test_the_timeline_puts_a_view_on_its_bases_row():
    with suppress(RuntimeError), watch() as report:
        base = torch.ones(3, requires_grad=True).exp()
        base[:1].zero_()
        base.sum().backward()
    timeline = report.timeline()
    title, row, *events = timeline.text.splitlines()
    assert row == "base" and timeline.png.startswith(b"\x89PNG")
    assert [event[:26].strip() for event in events] == [
        "saved v0",
        "written: v1",
        "error: found v1",
    ]
    assert events[1].endswith("base[:1].zero_()")


def test_the_timeline_of_a_healthy_run_and_of_nothing():
    with watch() as report:
        layer = nn.Linear(2, 2)
        for _ in range(50):
            layer(torch.ones(2, requires_grad=True)).sum().backward()
            torch.optim.SGD(layer.parameters()).step()
    assert "layer.weight" in report.timeline().text and "v51" in report.timeline().text
    with watch() as empty:
        pass
    assert "Nothing was saved" in empty.timeline().caption
    assert "cast no weight" in empty.casts().caption and empty.coverage().rows == []


@pytest.mark.parametrize("cache_enabled", [True, False])
def test_the_ledger_follows_the_real_cache(cache_enabled):
    layer, x = nn.Linear(2, 2, bias=False), torch.ones(2, 2)
    with watch() as report, torch.autocast("cpu", cache_enabled=cache_enabled):
        outs = [layer(x), layer(x)]
        torch.clear_autocast_cache()
        outs.append(layer(x))
    casts_in_the_graph = {out.grad_fn.next_functions[1][0].next_functions[0][0] for out in outs}
    rows = report.casts().rows
    assert len(rows) == len(casts_in_the_graph) == (2 if cache_enabled else 3)
    assert [row[3] != "never" for row in rows[:2]] == [cache_enabled, False]
    assert {(row[0], str(row[4])) for row in rows} == {("layer.weight", "✓ yes")}


def test_a_long_ledger_folds_and_keeps_the_faults():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(20)))
    with watch() as report, torch.autocast("cpu"):
        with replay_cache_bug():
            model[0](torch.ones(2, 2))
        model(torch.ones(2, 2))
    assert [str(row[4]) for row in report.casts().rows] == ["✗ none", "✓ yes"]
    assert "and 36 more" in report.casts().rows[1][0]
    states = [str(row[5]) for row in report.casts().rows]
    assert states == ["✗ reused, and passes no gradient", "✓ used once"]


def test_coverage_agrees_with_the_gradients():
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("used", "unused", "frozen")})
    model.frozen.requires_grad_(False)
    with watch() as report:
        model.used(model.frozen(torch.ones(2))).sum().backward()
    without = [n for n, p in model.named_parameters() if p.requires_grad and p.grad is None]
    model.zero_grad()
    assert report.coverage(model).missing == without == ["unused.weight", "unused.bias"]
    assert report.coverage().missing == [f"model.{name}" for name in without]
    assert (
        report.coverage().caption == "2 of 4 trainable tensors got a gradient. 2 more are frozen."
    )
    with pytest.raises(TypeError, match="takes an nn.Module"):
        report.coverage(model.parameters())


@pytest.mark.filterwarnings("error")
def test_the_learners_text_stays_text():
    name = '<b onclick="x">$\\bad{$ 重み'
    model = nn.ModuleDict({name: nn.Linear(2, 2)})
    with suppress(RuntimeError), watch() as report:
        with torch.autocast("cpu"):
            model[name](torch.ones(2, 2))
        loss = model[name](torch.ones(2, requires_grad=True)).sum()  # <script>$\bad{$
        nn.init.zeros_(model[name].weight)
        loss.backward()
    views = report.timeline(), report.casts(), report.cast_timeline(), report.coverage()
    for view in (report, *views):
        html = view._repr_html_()
        assert "&lt;b onclick" in html and "重み" in html
        assert "<b onclick" not in html and "<script" not in html


def test_probes_ignore_the_callers_modes():
    checks = [probes.no_grad_pass_poisons_cache, probes.stale_casts_survive_a_step]
    plain = [check() for check in checks]
    with torch.inference_mode(), torch.autocast("cpu", cache_enabled=False):
        assert [check.__wrapped__() for check in checks] == plain


def test_the_timeline_keeps_the_latest_writes_of_many_steps(monkeypatch):
    monkeypatch.setattr("gradclinic.watching.operations.record.MAX_EVENTS", 20)
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    optimizer, start = torch.optim.SGD(model.parameters()), model[0].weight._version
    with watch() as report:
        for _ in range(60):
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    versions = sorted(each.version - start for each in report._record.timeline.latest())
    assert versions == [58] * 4 + [59] * 8 + [60] * 8


@pytest.mark.parametrize(
    ("source", "shared"),
    [
        ('f(a, key=\'k\', b=rb"\\"k")  # k', ['f(a, key="...", b="...")']),
        ("print(f'k {d[\"k\"]:>{n}} k', x)", ['print("...", x)']),
        ("f('''k\nk = 1\nk''', x)", ['f("..."', '"..."', '"...", x)']),
        ("f('k\\\nk', x)", ['f("..."', '"...", x)']),
        ("é = f('é',\n  x", ['é = f("...",', "x..."]),
        ("x = 1\nf(x, 'k k", ["x = 1", "f(x,..."]),
        ("f(x, '''k\nk", ["f(x,...", "..."]),
    ],
)
def test_literals_are_elided(source, shared):
    lines = without_literals(tuple(f"{source}\n".splitlines(keepends=True)))
    assert [line.strip() for line in lines] == shared


def test_an_unfinished_f_string_is_elided():
    (line,) = without_literals(("f(x, f'k {y} k\n",))
    assert line.startswith("f(x,") and "k" not in line


def test_a_sentence_that_quotes_a_string_loses_it_and_our_own_advice_does_not():
    (finding,) = step_too_early()[0].findings
    quoting = replace(finding, summary="It's given 'hunter2'.", fix="drop 'hunter2', use 'none'.")
    shared = shareable(quoting)
    assert (shared.summary, shared.fix) == ('It\'s given "...".', "drop \"...\", use 'none'.")


def test_a_story_with_no_strings_is_shared_whole():
    with suppress(RuntimeError), watch() as report:
        nn.Conv2d(3, 2, 3)(torch.ones(2, 8, 8, 3))
    (finding,) = report.findings
    assert "[2, 8, 8, 3]" in report.to_json() and shareable(finding).story[-1] == finding.story[-1]


def test_a_line_whose_file_has_changed_is_not_shared():
    (finding,) = step_too_early()[0].findings
    old = finding.story[0]._replace(code="part of a long string")
    assert shareable(replace(finding, story=(old,))).story[0].code == "..."


def test_a_page_keeps_only_the_last_part_of_a_path():
    kept = '<img src="data:;base64,/ab/cd/e"><p>torch/nn/module.py, a / b / c, f(x)/n/m</p>'
    paths = r"<p>in /home/me/a.py and (C:\Users\me\b.py)</p>"
    assert without_folders(kept + paths) == kept + "<p>in .../a.py and (.../b.py)</p>"


def cut_after(healthy_steps, steps, deep=None):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(show=False, deep=deep) as report:
        for step in range(steps):
            optimizer.zero_grad()
            loss = model(torch.ones(2, 2)).square().mean()
            (loss if step < healthy_steps else loss.detach().requires_grad_()).backward()
            optimizer.step()
    return report


@pytest.mark.parametrize(
    ("healthy_steps", "start", "end"),
    [
        (0, "0 of 2 weights moved", ")."),
        (3, "No step after step 3 had a gradient.", "whole run, 2 of 2 weights moved."),
        (5, "2 of 2 weights moved.", "what happened before step 6."),
    ],
)
def test_the_count_of_moved_weights_says_when_it_includes_healthy_steps(healthy_steps, start, end):
    report = cut_after(healthy_steps, steps=6)
    last_line = str(report).splitlines()[-1]
    assert report.findings and last_line.startswith(start) and last_line.endswith(end)


@pytest.mark.parametrize("healthy_steps", [10, 29, 30])
def test_the_loop_alone_shows_that_the_gradients_stopped(healthy_steps):
    first_line = cut_after(healthy_steps, steps=30, deep=0).chart().lines["gradients"][0]
    said = f"No step after step {healthy_steps} had a gradient." in first_line
    assert said == (healthy_steps == 10)


@pytest.mark.parametrize("deep", [0, None])
def test_an_error_before_any_training_is_not_taken_for_training_unseen(deep):
    with pytest.raises(KeyError), watch(deep=deep) as report:
        {}["learning_rate"]
    assert "unseen" not in str(report) and "no findings" not in str(report)
