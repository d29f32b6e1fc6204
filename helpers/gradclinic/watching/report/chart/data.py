"""What goes in?"""

from gradclinic.views.words import counted
from gradclinic.watching.loop.data import summaries
from gradclinic.watching.loop.data.feeds import Feed
from gradclinic.watching.loop.data.loaders import DataSource
from gradclinic.watching.operations.record import Record
from gradclinic.watching.report.chart import batches, next_token
from gradclinic.watching.report.chart.panel import Panel

MAX_FEEDS = 3
UNRELATED, MIN_ROWS = 1.5, 100  # a separation of the classes, and the rows needed to state it


def lines(record: Record) -> list[str]:
    feeds, found = _feeds(record), []
    for feed, count in feeds.items():
        calls = f"{counted(count, 'call')} at {feed.site.place}"
        found.append(f"{feed.name}, {calls}: {batches.describe(feed)}.")
        on_loader = [*_on_loader(feed.source), *batches.before_changes(feed)]
        if remarks := [*on_loader, *_on_repeats(feed), *_on_classes(feed)]:
            found.append(" ".join(remarks))
    found += next_token.lines(record)
    if any(feed.calls > len(feed.looks) for feed in feeds):
        found[-1] += " Ranges, here and below, are from a sample of the calls."
    if found or not record.model_calls:
        return found
    if record.data.models:
        return ["No model was seen to train."]
    return ["Not seen: no model was given a tensor, alone or in a list or dict."]


def panels(record: Record) -> list[Panel]:
    if not (feeds := _feeds(record)):
        return []
    feed = next(iter(feeds))
    healthy = "each row looks as you meant it to, and its target is the right one."
    return [
        *batches.rows_panel(f"Rows as {feed.name} got them", healthy, feed),
        *batches.targets_panel(feed),
    ]


def _feeds(record: Record) -> dict[Feed, int]:
    """One for each line that trains a model, with its calls. Of a sweep's models, the latest."""
    by_site = {}
    for model in record.data.models.values():
        trains = [feed for feed in model.training.values() if feed.learns and feed.looks]
        for feed in trains or filter(None, [model.main]):
            line = feed.site.own_line
            # A line has a feed for each mode that it trains in, and for each of its callers.
            calls = sum(each.calls for each in trains if each.site.own_line == line) or feed.calls
            by_site[line, feed.learns, model.info.layer] = feed, calls
    most_used = sorted(by_site.values(), key=lambda pair: -pair[1])[:MAX_FEEDS]
    return dict(pair for pair in by_site.values() if pair in most_used)


def _on_loader(source: DataSource | None) -> list[str]:
    if source is None or not (source.has_trained or source.passes > 1):
        return []
    size = "is a stream" if source.rows is None else f"has {counted(source.rows, 'row')}"
    order = ", in their stored order" if source.is_in_order and source.rows else ""
    remarks = [f"The loader {size}{order}, and was started {batches.times(source.passes)}."]
    if source.repeats_by_worker:
        remarks.append(f"Its {source.workers} workers all begin with the same batches.")
    if source.copied_generator:
        remarks.append(f"Each worker gets a copy of the generator `{source.copied_generator}`.")
    return remarks


def _on_repeats(feed: Feed) -> list[str]:
    same, looks = summaries.repeated_looks(feed), len(feed.looks)
    if same < 3 or same < looks / 2:
        return []
    return [f"The inputs were the same in {same} of the {looks} calls looked at."]


def _on_classes(feed: Feed) -> list[str]:
    remarks = []
    single, looked_at = summaries.one_class_batches(feed)
    if 2 * len(single) >= looked_at > 1:
        remarks.append(f"{len(single)} of the {looked_at} batches looked at hold one class only.")
    if (relation := summaries.relation(feed)) is None:
        return remarks
    if 4 * relation.relabelled >= relation.seen_again >= 8:
        again = f"Of {counted(relation.seen_again, 'input')} seen again"
        remarks.append(f"{again}, {relation.relabelled:,} came with another class.")
    if relation.rows >= MIN_ROWS and (relation.separation or UNRELATED) < UNRELATED:
        remarks.append(
            f"Over {relation.rows:,} rows, the classes' mean inputs differ about as little as with "
            f"random labels (F = {relation.separation:.1f})."
        )
    return remarks
