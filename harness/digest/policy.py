"""The stand-in model for the digest task. It sees only the request, never a cell or a seam's setting."""

import random
import re

from seamtap.harness.standin import Script, tool_call
from seamtap.recordings.jsonvalues import Json, as_object, as_objects, as_text, parse


def policy_for(temperament: str = "competent") -> Script:
    """A competent model reads each page that is mentioned, drafts, counts, publishes and answers.

    `repeats_search` never gets past its first search. `miscounts` writes too much, without counting, and shortens
    a text only when told to. `never_finishes` goes on counting words after it has published, until it is spoken to.
    """

    def reply(request: Json) -> Json:
        messages = as_objects(request["messages"])
        made = [
            as_object(call.get("function")) for message in messages for call in as_objects(message.get("tool_calls"))
        ]
        calls = [(call.get("name"), as_object(parse(as_text(call.get("arguments"))))) for call in made]
        results = [as_text(message.get("content")) for message in messages if message.get("role") == "tool"]
        was_spoken_to = len(messages) > 1 and messages[-1].get("role") == "user"
        asked = [given.get("page") for name, given in calls if name == "search"]
        mentioned = {
            int(page) for text in [messages[0]["content"], *results] for page in re.findall(r"page (\d)", text)
        }
        if unread := sorted(mentioned if temperament == "repeats_search" else mentioned - set(asked)):
            return tool_call(request, "search", page=unread[0])

        drafts = [given["text"] for _, given in calls if "text" in given]
        low, high = map(int, re.findall(r"(\d+) to (\d+) words", messages[0]["content"])[0])
        extra = 20 if temperament == "miscounts" else 0
        first = (
            drafts[0] if drafts else _draft(results, low + extra, high + extra, random.Random(request.get("seed", 0)))
        )
        shortened = " ".join(first.split()[:high])
        if not drafts and temperament != "miscounts":
            return tool_call(request, "count_words", text=first)
        if "Published." not in results:
            return tool_call(request, "publish", text=shortened if results[-1].startswith("Denied") else first)
        if temperament == "never_finishes" and not was_spoken_to:
            return tool_call(request, "count_words", text=first)
        return {"role": "assistant", "content": shortened if was_spoken_to else first}

    return reply


def _draft(read: list[str], low: int, high: int, dice: random.Random) -> str:
    """Some of the sentences that it can still see, in their order."""
    sentences = [each.split() for text in read for each in re.findall(r"[A-Z][^.:]*\.", text) if "page" not in each]
    chosen: list[int] = []
    for place in dice.sample(range(len(sentences)), len(sentences)):
        if (words := sum(len(sentences[n]) for n in chosen)) < low and words + len(sentences[place]) <= high:
            chosen.append(place)
    return " ".join(word for place in sorted(chosen) for word in sentences[place])
