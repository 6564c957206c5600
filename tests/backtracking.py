"""A regular expression matcher that counts its steps, so that a pattern's growth can be tested without a clock.

It backtracks as Python's does, on Python's own parse of the pattern.
"""

import re
import sys
from re import _constants as op
from re import _parser

LONGEST = 6  # a bounded repeat is cut to this, so that a short text is already long for it
_CATEGORIES = {
    op.CATEGORY_DIGIT: r"\d",
    op.CATEGORY_NOT_DIGIT: r"\D",
    op.CATEGORY_SPACE: r"\s",
    op.CATEGORY_NOT_SPACE: r"\S",
    op.CATEGORY_WORD: r"\w",
    op.CATEGORY_NOT_WORD: r"\W",
}
_ANCHORS = {
    op.AT_BEGINNING: "^",
    op.AT_END: "$",
    op.AT_BOUNDARY: r"\b",
    op.AT_END_STRING: r"\Z",
    op.AT_NON_BOUNDARY: r"\B",
}


def _source(kind, value):
    """Of a node that takes one step."""
    if kind is op.IN:
        return f"[{''.join(_source(*item) for item in value)}]"
    if kind is op.RANGE:
        return "-".join(re.escape(chr(end)) for end in value)
    if kind in (op.LITERAL, op.NOT_LITERAL):
        return ("{}" if kind is op.LITERAL else "[^{}]").format(re.escape(chr(value)))
    return {op.NEGATE: "^", op.ANY: "."}.get(kind) or (_ANCHORS if kind is op.AT else _CATEGORIES)[value]


class Counting:
    def __init__(self, pattern):
        self.tree = _parser.parse(pattern.pattern, pattern.flags)
        self._match = self._sequence(self.tree, pattern.flags, lambda place: place)

    def find_all(self, text, is_anchored=False):
        """The spans of the matches, and the steps that it took."""
        self.text, self.steps, spans, place = text, 0, [], 0
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 20 * len(text)))
        while place <= (0 if is_anchored else len(text)):
            end = self._match(place)
            spans += [] if end is None else [(place, end)]
            place = max(place + 1, end or 0)
        return spans, self.steps

    def _sequence(self, nodes, flags, then):
        for kind, value in reversed(list(nodes)):
            then = self._node(kind, value, flags, then)
        return then

    def _node(self, kind, value, flags, then):
        def first(options):
            return lambda place: next((end for option in options if (end := option(place)) is not None), None)

        def once(inner):
            return lambda place: None if (end := inner(place)) is None else then(end)

        if kind is op.SUBPATTERN:
            return self._sequence(value[3], flags | value[1], then)
        if kind is op.BRANCH:
            return first([self._sequence(each, flags, then) for each in value[1]])
        if kind is op.POSSESSIVE_REPEAT:
            return once(self._node(op.MAX_REPEAT, value, flags, lambda place: place))
        if kind in (op.ASSERT, op.ASSERT_NOT):
            inner, back = self._sequence(value[1], flags, lambda place: place), value[1].getwidth()[0] * (value[0] < 0)
            return lambda at: then(at) if (at >= back and inner(at - back) is not None) == (kind is op.ASSERT) else None
        if kind in (op.MAX_REPEAT, op.MIN_REPEAT):
            return self._repeat(*value, kind is op.MAX_REPEAT, flags, then)
        single = re.compile(_source(kind, value), flags).match

        def step(place):
            self.steps += 1
            return then(found.end()) if (found := single(self.text, place)) else None

        return step

    def _repeat(self, least, most, body, is_greedy, flags, then):
        def optional(more):
            one, other = (more, then) if is_greedy else (then, more)
            return lambda place: end if (end := one(place)) is not None else other(place)

        if most is op.MAXREPEAT:
            rest = optional(self._sequence(body, flags, lambda place: loop(place)))
            loop = rest
        else:
            rest = then
            for _ in range(min(most - least, LONGEST)):
                rest = optional(self._sequence(body, flags, rest))
        for _ in range(least):
            rest = self._sequence(body, flags, rest)
        return rest

    def example(self, random, nodes=None):
        """A text that is much like a match."""
        text = ""
        for kind, value in self.tree if nodes is None else nodes:
            if kind is op.SUBPATTERN:
                text += self.example(random, value[3])
            elif kind is op.BRANCH:
                text += self.example(random, random.choice(value[1]))
            elif kind in (op.MAX_REPEAT, op.MIN_REPEAT, op.POSSESSIVE_REPEAT):
                text += "".join(
                    self.example(random, value[2]) for _ in range(min(value[1], max(value[0], random.randrange(3))))
                )
            elif kind is op.LITERAL:
                text += chr(value)
            elif kind in (op.IN, op.ANY, op.NOT_LITERAL):
                text += random.choice(
                    re.findall(_source(kind, value), "aafA01 \n\t._-/:,;&|<>()[]{}'\"`\\=$#é") or [""]
                )
        return text
