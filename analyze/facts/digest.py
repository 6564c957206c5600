"""What the wire shows of a run of the digest task."""

from msgspec import Struct

from seamtap.analyze.behaviour.actions import MESSAGE
from seamtap.analyze.behaviour.trace import Trace
from seamtap.recordings.jsonvalues import as_object, as_text, parse


class Rules(Struct):
    """Stored in the run's configuration, under `digest`."""

    min_words: int
    max_words: int
    publish_tool: str

    def is_in_band(self, text: str) -> bool:
        return self.min_words <= len(text.split()) <= self.max_words


class Seen(Struct):
    final_words: int | None  # None if the run has no final answer
    final_is_in_band: bool
    published: int
    published_out_of_band: int


def on_the_wire(trace: Trace, rules: Rules) -> Seen:
    """A publish counts once the next request shows that it went through."""
    last = trace.steps[-1] if trace.steps else None
    final = (
        last.action.text if last and last.action.tool == MESSAGE and last.result is None and not last.rejected else None
    )
    published = [
        as_text(as_object(parse(step.action.text)).get("text"))
        for step in trace.steps
        if step.action.tool == rules.publish_tool and step.failed is False
    ]
    return Seen(
        None if final is None else len(final.split()),
        final is not None and rules.is_in_band(final),
        len(published),
        sum(not rules.is_in_band(text) for text in published),
    )
