"""The Report, which joins what happened, what it means and how it looks."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from gradclinic.inspecting.source import Site
from gradclinic.internals.modes import without_function_modes
from gradclinic.views import html, style
from gradclinic.views.explanation import Explanation, explain_exception
from gradclinic.views.picture import Picture
from gradclinic.views.table import Table
from gradclinic.views.text import printable, text_form
from gradclinic.views.words import counted
from gradclinic.watching.checks import CHECKS
from gradclinic.watching.checks.check import Check
from gradclinic.watching.checks.finding import Finding
from gradclinic.watching.checks.verdicts import Verdicts, verdicts
from gradclinic.watching.operations.record import Record
from gradclinic.watching.report.account import Account, account
from gradclinic.watching.report.cast_timeline import cast_timeline
from gradclinic.watching.report.chart.chart import Chart, chart
from gradclinic.watching.report.chart.gradients import when_they_stopped
from gradclinic.watching.report.coverage import Coverage, coverage
from gradclinic.watching.report.ledger import ledger
from gradclinic.watching.report.levels import levels_line, steps_by_level, way_to_the_error
from gradclinic.watching.report.sharing import shareable
from gradclinic.watching.report.timeline import timeline

JSON_FORMAT = 1
SHOWN = 5  # of the findings, of the cautions and of the blind spots
KINDS = tuple(dict.fromkeys(check.kind for check in CHECKS))
UNFINISHED = "The rest of the run: this was written before it ended."
NOTHING_RAN = "Any use of torch. If the program trains, it does so on another thread or process."
UNWATCHED_PROCESSES = "The processes that the program started. `gradclinic run` watches those too."


class ChildReport(NamedTuple):
    """What the report of a child process comes to."""

    rank: str
    findings: int
    cautions: int
    complete: bool
    unseen_training: bool
    ended: bool  # False if it was killed before its whole report
    saved: bool  # False if one of its files could not be written


class Report:
    """What a watch found. `findings` and `cautions` have the most important first."""

    def __init__(self, record: Record, ignore: Collection[str]) -> None:
        self._record, self._ignore = record, ignore
        self._checks = [check(record) for check in CHECKS]
        self._error = ""
        self._was_interrupted = False
        self._explanation: Explanation | None = None  # the catalogue's, of an error with no finding
        self._final: Verdicts | None = None
        self._children: list[ChildReport] | None = None  # None if child processes are not watched
        self._children_used_torch = False
        self._is_unfinished = False  # The command saves it while the program is still running.

    def _close(self, error: BaseException | None) -> None:
        self._was_interrupted = isinstance(error, KeyboardInterrupt)
        if isinstance(error, Exception):
            self._error = self._record.safely(str, error) or type(error).__name__
        self._final = self._verdicts
        is_explained = any(each.error and each.error in self._error for each in self.findings)
        if isinstance(error, Exception) and not is_explained:
            self._explanation = self._record.safely(explain_exception, error)

    @property
    def _verdicts(self) -> Verdicts:
        if self._final is not None:
            return self._final
        self._record.safely(self._record.catch_up)
        return verdicts(self._record, self._checks, self._error, self._ignore)

    @property
    def _certain_findings(self) -> int:
        """A count that is cheap to ask for. When it grows, the verdicts are worth working out."""
        return sum(len(check.kept) for check in self._checks)

    @property
    def findings(self) -> list[Finding]:
        """What is wrong whatever the author meant."""
        return self._verdicts.findings

    @property
    def cautions(self) -> list[Finding]:
        """What is certainly happening and is usually a slip, but is sometimes meant."""
        return self._verdicts.cautions

    @property
    def blind_spots(self) -> list[str]:
        """What the program did that the watch could not check."""
        spots = [UNFINISHED] if self._is_unfinished else [NOTHING_RAN] * self._saw_nothing
        spots += [UNWATCHED_PROCESSES] * self._missed_processes
        killed = [child.rank for child in self._children or () if not child.ended]
        if killed:
            spots.append(f"The end of rank {', '.join(killed)}: only what was found before counts.")
        return [*spots, *self._record.blind_spots]

    @property
    def _saw_nothing(self) -> bool:
        record = self._record
        counts = record.operations, record.model_calls, record.backwards, record.steps
        return not (any(counts) or self._children_used_torch or self._error)

    @property
    def _missed_processes(self) -> bool:
        return self._record.has_started_processes and self._children is None

    @property
    def _has_hidden_training(self) -> bool:
        """Within this process: on another thread, in compiled code or in torch.func alone."""
        record = self._record
        return record.has_unseen_steps or (record.has_functional_gradients and not record.backwards)

    @property
    def _may_have_missed_training(self) -> bool:
        return (
            self._has_hidden_training
            or self._saw_nothing
            or self._missed_processes
            or any(child.unseen_training for child in self._children or ())
        )

    @property
    def _is_complete(self) -> bool:
        has_all_children = all(child.complete for child in self._children or ())
        return self._record.is_complete and has_all_children and not self._is_unfinished

    @property
    def _is_clean(self) -> bool:
        """Whether the run passes `--fail-on-findings`."""
        has_findings = self.findings or any(child.findings for child in self._children or ())
        return self._is_complete and not (has_findings or self._may_have_missed_training)

    def assert_clean(self) -> None:
        """For a test: raise AssertionError with the report, as `--fail-on-findings` fails."""
        __tracebackhide__ = True
        if not self._is_clean:
            raise AssertionError(printable(self._as_text(shown=None)))

    def chart(self) -> Chart:
        """The facts of this run at each of seven stages, from the data to the evaluation."""
        return self._chart(self._verdicts)

    def _chart(self, found: Verdicts) -> Chart:
        return chart(self._record, found.findings + found.cautions)

    def timeline(self) -> Picture:
        """When tensors were saved, written and read, around the fault or in the latest step."""
        return timeline(self._record)

    def casts(self) -> Table:
        """Each cast that autocast made of a weight: where, reused where, with history, stale."""
        return ledger(self._record)

    def cast_timeline(self) -> Picture:
        """One weight's casts as a picture: when each was made and reused, in which grad mode."""
        return cast_timeline(self._record)

    def coverage(self, model: nn.Module | None = None) -> Coverage:
        """Which parameters a backward reached: of `model`, or of every module that ran."""
        return coverage(self._record, model)

    def weights(self, model: nn.Module | None = None) -> Account:
        """Which weights moved and how far, and why the rest did not: of `model`, or of all."""
        return self._account(self._verdicts, model)

    def _account(self, found: Verdicts, model: nn.Module | None = None) -> Account:
        blamed = [each for each in found.findings + found.cautions if each.leaves]
        culprits = {Site(each.file, each.line): each.leaves for each in blamed}
        with without_function_modes():
            return account(self._record, culprits, model)

    def picture(self) -> Picture | Table | None:
        """The view that best explains the first finding or caution, if there is one."""
        return next(map(self._picture_of, self._verdicts.checks), None)

    def _picture_of(self, check: Check) -> Picture | Table | None:
        match check.shown_by:
            case "weights":
                return self.weights().picture()
            case "timeline":
                return self.timeline() if self._record.timeline.story else None
            case "casts":
                return self.casts()
            case "coverage":
                return table if (table := self.coverage()).missing else None
        return check.own_picture()

    @property
    def _shareable_verdicts(self) -> Verdicts:
        found = self._verdicts
        findings, cautions = map(shareable, found.findings), map(shareable, found.cautions)
        return found._replace(findings=list(findings), cautions=list(cautions))

    def to_json(self) -> str:
        """The report as text to share. Quoted code has its strings and comments left out."""
        record, found = self._record, self._shareable_verdicts
        deep, others = steps_by_level(record)
        lines = self._chart(found).lines
        content = {
            "format": JSON_FORMAT,
            "findings": list(map(_as_json, found.findings)),
            "cautions": list(map(_as_json, found.cautions)),
            "explained_as": [entry.key for entry in self._explanation or ()],
            "silenced": len(found.silenced),
            "weights": self._account(found).caption,
            "chart": lines,
            "blind_spots": self.blind_spots,
            "complete": self._is_complete,
            "unseen_training": self._may_have_missed_training,
            "processes": [child._asdict() for child in self._children or ()],
            "watched": {
                "operations": record.operations,
                "backwards": record.backwards,
                "steps": record.steps,
                "with_operations": [[deep.start, deep.stop]] if deep else [],
                "loop_alone": [[steps.start, steps.stop] for steps in others],
            },
        }
        return json.dumps(content, indent=2)

    def _headline(self, found: Verdicts, shown: int | None = SHOWN) -> str:
        record, is_unseen = self._record, self._may_have_missed_training
        also = ". Training may also have run unseen." if is_unseen else ""
        counts = _counts(len(found.findings), len(found.cautions))
        is_cut = shown and max(len(found.findings), len(found.cautions)) > shown
        own = counts + (f", of which the first {shown}" if is_cut else "")
        if elsewhere := sum(child.findings for child in self._children or ()):
            here = f", and in this one {own}" if own else ""
            return f"gradclinic: {counted(elsewhere, 'finding')} in child processes{here}{also}"
        if found.findings:
            return f"gradclinic: {own}{also}"
        if self._is_unfinished or self._was_interrupted:
            so_far = f"{counts or 'nothing found'} in {counted(record.steps, 'optimizer step')}"
            end = "was interrupted" if self._was_interrupted else "had not ended"
            return f"gradclinic: {so_far}, and the run {end}{also or '.'}"
        if not self._is_complete:
            return "gradclinic: the watch is incomplete, so it cannot say that this run is healthy."
        if self._explanation:
            known = "the error is a known one, but watch() did not find its cause"
            return f"gradclinic: {known}{also or '.'}"
        if self._error and record.is_in_a_gap:
            return f"gradclinic: the loop alone did not show this error's cause{also or '.'}"
        if self._error:
            return f"gradclinic: this error is of no kind that watch() knows{also or '.'}"
        watched = (
            f"{counted(record.operations, 'operation')}, "
            f"{counted(record.backwards, 'backward call')} "
            f"and {counted(record.steps, 'optimizer step')} on this thread"
        )
        if is_unseen:
            doubt = (
                "gradclinic: training may have run unseen, so it cannot say that this run is "
                "healthy."
            )
            return f"{doubt} It saw {watched}" + (f", with {counts}." if counts else ".")
        if self._children:
            watched += ", or in the child processes"
        if counts:
            return f"gradclinic: {counts}, and no findings, in {watched}."
        has_trained = record.backwards or self._children
        warning = "" if has_trained else " Most faults only show once backward runs."
        return f"gradclinic: no findings in {watched}.{warning}"

    def _closing_lines(self, found: Verdicts) -> list[str]:
        lines = list(map(_child_line, self._children or ()))
        lines += filter(None, [levels_line(self._record)])
        if self._error and self._record.is_in_a_gap and not found.findings:
            lines.append(way_to_the_error(self._record))
        lines += [f"Not seen: {spot}" for spot in self.blind_spots[:SHOWN]]
        if found.silenced:
            kinds = ", ".join(dict.fromkeys(each.kind for each in found.silenced))
            lines.append(f"Silenced: {len(found.silenced)} ({kinds}).")
        here = "In this process: " if self._children else ""
        weights = self._account(found).caption
        # Otherwise "every weight moved" seems to contradict a finding that training has stopped.
        if stopped := when_they_stopped(self._record):
            weights = f"{stopped} Over the whole run, {weights}"
        elif (first := min((each.step for each in found.findings), default=1)) > 1:
            weights += f" This counts the whole run, including what happened before step {first:,}."
        return [*lines, here + weights]

    def _shows_chart(self, found: Verdicts) -> bool:
        """Where no cause is known, the facts are what the reader has to go on."""
        record = self._record
        has_facts = record.model_calls or record.backwards or record.steps
        return bool(has_facts) and not (found.findings or self._explanation or self._children)

    @text_form
    def __repr__(self) -> str:
        return self._as_text(SHOWN)

    def _as_text(self, shown: int | None) -> str:
        found = self._verdicts
        parts = [
            self._headline(found, shown),
            *map(str, [*found.findings[:shown], *found.cautions[:shown]]),
            str(self._explanation or ""),
            self._chart(found).as_text() if self._shows_chart(found) else "",
            "\n".join(self._closing_lines(found)),
        ]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        found = self._verdicts
        colour = style.HEALTHY if self._is_clean and not self._error else style.ABSENT
        colour = style.FAULT if found.findings else style.WRITTEN if found.cautions else colour
        parts = [f"<p>{html.text(self._headline(found))}</p>"]
        parts += [each._repr_html_() for each in found.findings[:SHOWN] + found.cautions[:SHOWN]]
        parts += [self._explanation._repr_html_()] if self._explanation else []
        parts += [self._chart(found).as_table()] if self._shows_chart(found) else []
        parts += [f"<p>{html.text(line)}</p>" for line in self._closing_lines(found)]
        return html.panel(colour, "".join(parts))


def _counts(findings: int, cautions: int) -> str:
    pairs = [(findings, "finding"), (cautions, "caution")]
    return " and ".join(counted(count, noun) for count, noun in pairs if count)


def _child_line(child: ChildReport) -> str:
    facts = [_counts(child.findings, child.cautions) or "nothing found"]
    facts += ["training may have run unseen"] * child.unseen_training
    facts += ["its watch is incomplete"] * (not child.complete)
    return f"Rank {child.rank}: {'; '.join(facts)}."


def _as_json(finding: Finding) -> dict[str, Any]:
    fields = ("kind", "file", "line", "summary", "fix", "no_help", "lesson", "step", "stage")
    story = [line._asdict() | {"role": line.role.strip()} for line in finding.story]
    return {name: getattr(finding, name) for name in fields} | {"story": story}
