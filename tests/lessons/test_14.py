from gradclinic.course import practice


def test_the_script_in_the_lesson_is_that_of_its_case(lesson):
    assert lesson["case"].script.rstrip() in [cell.source for cell in lesson.cells]


def test_the_three_changes_end_as_the_lesson_says(lesson):
    replies = [" ".join(c.result) for c in lesson.cells if "case.check(" in c.source]
    retained, forgotten, detached, untouched = replies
    assert "modified by an inplace operation" in retained
    assert "not cured. At step 2," in forgotten
    assert "cured 1 of 2 faults. At step 5," in detached
    assert "Not solved yet" in untouched


def test_the_loss_falls_with_the_false_cure(lesson):
    _, history = lesson["changed"]("optimizer.step()", "optimizer.step(); state = None")()
    assert len(history) == 6 and history[-1] < 0.8 * history[0]


def test_both_repairs_pass(lesson):
    script = lesson["case"].script.replace("state = None", "state = None; model.train()")
    names = {}
    exec(script.replace("optimizer.step()", "optimizer.step(); state = state.detach()"), names)
    assert "Right. All 24 steps" in str(lesson["case"].check(names["train"]))


def test_hints_move_to_the_second_fault_once_a_check_has_met_it(lesson):
    case = lesson["case"]
    case.check(lesson["changed"]("optimizer.step()", "optimizer.step(); state = state.detach()"))
    assert any("lesson 10" in case.hint().message for _ in range(3))


def test_a_shown_case_asks_for_a_new_cell_and_replaces_none(lesson, monkeypatch):
    asked = []
    monkeypatch.setattr(lesson.shell, "set_next_input", lambda *a, **k: asked.append((a, k)))
    lesson.run("practice(3)")
    assert asked == [((f"{practice(3).script}\n\nmodel, history = train()",), {})]
