"""Seeing through what a harness adds to each result: a status block, or a count of steps, tokens or time.

None of this knows a harness. A block is known by its name, and a counter by its frame, its words, or its place at the
end of the results of different actions.
"""

import re

NUMBER = re.compile(r"[0-9]++(?:[.,][0-9]++)*+")
_CLOSING_TAG = re.compile(r"</([\w:-]{1,60})>$")
_STATUS_NAME = re.compile(r"environment|status|reminder|context|budget|usage|meta|state|system|notice|harness", re.I)
_OUTPUT_NAME = re.compile(r"output|result|response|content|std|error|observation|progress|log", re.I)
_FRAMED = re.compile(r"[\[(<{].*[\])>}]\W{0,2}")
_ABOUT_THE_AGENT = re.compile(
    r"\b(?:tokens?|context|turns?|budget|(?:steps?|calls?|\w{1,9}) (?:left|remaining|used))\b", re.I
)
_ABOUT_ITS_STEPS = re.compile(
    r"\W{0,9}(?:step|iteration|turn|round|message|call|cost|time|current \w{1,9})\W{1,4}\d", re.I
)
_EDGE_LINES, _FOOTER_LINES, _FOOTER_CHARACTERS = 3, 12, 600


def _last_block(text: str) -> tuple[str, int]:
    """The name and start of the tagged block that ends `text`, if something stands before it."""
    tag = _CLOSING_TAG.search(text[-64:]) if text.endswith(">") else None
    start = max(text.rfind(f"<{tag[1]}>"), text.rfind(f"<{tag[1]} ")) if tag else 0
    return (tag[1], start) if tag and start > 0 and not _OUTPUT_NAME.search(tag[1]) else ("", len(text))


def without_status(result: str) -> str:
    for _ in range(_EDGE_LINES) if "</" in result.rstrip()[-64:] else ():
        name, start = _last_block(result.rstrip())
        if not (name and _STATUS_NAME.search(name)):
            break
        result = result[:start]
    return result


def is_counter(line: str, is_apart: bool) -> bool:
    """Of a line at the edge of a result."""
    line = line.strip()[:200]
    return bool(_FRAMED.fullmatch(line) or _ABOUT_THE_AGENT.search(line) or (is_apart and _ABOUT_ITS_STEPS.match(line)))


def counters_masked(result: str, footer_lines: int = 0) -> str:
    """A result of one line is the tool's own, whatever it looks like."""
    start = _last_block(result)[1]
    lines = result[:start].rstrip().split("\n")
    edges = {0, *range(max(0, len(lines) - _EDGE_LINES), len(lines))} if lines[1:] else ()
    for place in edges:
        if is_counter(lines[place], is_apart=place > 1 and not lines[place - 1].strip(" -=*#")):
            lines[place] = NUMBER.sub("#", lines[place])
    if footer_lines and start == len(result):
        lines[-footer_lines:] = [NUMBER.sub("#", line) for line in lines[-footer_lines:]]
    return "\n".join([*lines, NUMBER.sub("#", result[start:])])


class Footer:
    """Learns the lines that end one result after another, apart from their numbers."""

    def __init__(self) -> None:
        self._ending = ""  # of the last result
        self._last_line: bytes | None = None  # of that, without all that could be masked
        self._action = self._lines = 0

    def lines_in(self, action: int, result: str) -> int:
        ending = result[-_FOOTER_CHARACTERS:]
        last_line = ending.rpartition("\n")[2].encode("ascii", "ignore").translate(None, b"0123456789.,#")
        shared, most = _shared_lines(ending, self._ending) if last_line == self._last_line else (0, 1)
        if action != self._action and shared < most:  # what two different results share is no part of either
            self._lines = min(shared, self._lines or shared)
        elif shared < self._lines:
            self._lines = 0
        self._ending, self._last_line, self._action = ending, last_line, action
        return self._lines


def _shared_lines(one: str, other: str) -> tuple[int, int]:
    """How many of their last lines are alike, and how many could have been."""
    ours, theirs = one.rsplit("\n", _FOOTER_LINES)[::-1], other.rsplit("\n", _FOOTER_LINES)[::-1]
    shared, most = 0, min(len(ours), len(theirs))
    while shared < most and NUMBER.sub("#", ours[shared]) == NUMBER.sub("#", theirs[shared]):
        shared += 1
    return shared, most
