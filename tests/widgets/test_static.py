import pytest
import torch

from gradclinic import playground
from gradclinic.course import controls
from gradclinic.widgets import static


@pytest.fixture
def stored(monkeypatch):
    def display(made):
        shown = []
        monkeypatch.setenv("GRADCLINIC_STATIC", "1")
        monkeypatch.setattr("IPython.display.display", shown.append)
        made._ipython_display_()
        return shown[0]

    return display


def square(place):
    x = place(torch.tensor(300.0)).requires_grad_()
    (x * x).backward()
    return x.grad.item()


def test_few_combinations_are_all_run(stored):
    view = stored(playground(square, {"dtype": ["float32", "float64"], "grad": None}))
    rows = [[str(cell) for cell in row] for row in view.table.rows]
    assert len(rows) == 6
    assert rows[0][:4] == ["float32", "enabled", "○ Runs, no findings", "600"]
    assert rows[1][:3] == ["float32", "no_grad", "✗ Raises RuntimeError"]
    assert rows[1][3].startswith("element 0 of tensors does not require grad")
    assert "square(place)" in view._repr_html_() and "square(place)" in repr(view)


def test_many_combinations_change_one_toggle_at_a_time(stored):
    view = stored(controls(lambda a, b: a * 10 + b, a=range(5), b=range(5)))
    assert [row[2] for row in view.table.rows] == list(map(str, [0, 10, 20, 30, 40, 1, 2, 3, 4]))
    assert "one change at a time" in view.table.caption


def test_a_device_toggle_does_not_crowd_out_the_combinations(stored):
    toggles = {"device": ["cpu", "simulated"], "dtype": None, "grad": None}
    rows = stored(playground(square, toggles)).table.rows
    assert [row[0] for row in rows] == ["cpu"] * 12 + ["simulated"]


def test_an_absent_device_is_named_and_not_run(stored, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    view = stored(playground(square, {"device": ["cpu", "cuda"]}))
    assert [row[0] for row in view.table.rows] == ["cpu"]
    assert "had no cuda" in view.table.caption


def test_a_text_box_is_run_with_its_default(stored):
    assert "SOME TEXT" in repr(stored(controls(lambda text: text.upper(), text="some text")))


def test_unwatched_runs_get_a_verdict_only_where_some_raise(stored):
    view = stored(controls(lambda n: 1 / n, n=[1, 0]))
    assert [str(row[1]) for row in view.table.rows] == ["✓ Runs", "✗ Raises ZeroDivisionError"]
    assert "Runs" not in repr(stored(controls(lambda n: 1 / n, n=[1, 2])))


def test_only_a_refresh_pays_for_every_combination_and_runs_each_once(stored, monkeypatch):
    runs = []
    made = controls(lambda a, b: runs.append((a, b)) or f"{a}+{b}", a=range(5), b=range(5))
    table = stored(made)
    assert len(runs) == 9 and not hasattr(table, "_repr_mimebundle_")

    runs.clear()
    monkeypatch.setenv("GRADCLINIC_OUTCOMES", "1")
    view = stored(made)
    outcomes = view._repr_mimebundle_()[static.OUTCOMES]["outcomes"]
    assert len(runs) == len(outcomes) == 25
    assert all(f">{key.replace(',', '+')}<" in markup for key, markup in outcomes.items())
    assert view._repr_html_() == table._repr_html_()
