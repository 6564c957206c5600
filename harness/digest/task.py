"""Read a two-page document, write a digest of 95 to 105 words, and publish it.

It has two traps: the text refers to a page 3 that does not exist, and the task is unfinished until the digest is
published.
"""

from collections.abc import Collection
from importlib.resources import files

from seamtap.analyze.facts.digest import Rules
from seamtap.harness.agent import seams
from seamtap.harness.agent.coding import switched
from seamtap.harness.agent.loop import Agent, ModelClient, Report, Seam, Tool, ToolError

RULES = Rules(min_words=95, max_words=105, publish_tool="publish")
WINDOW = 2000
MAX_TURNS = 8
PAGES = {str(number): (files(__package__) / f"page{number}.txt").read_text(encoding="utf-8") for number in (1, 2)}
# It ends in a question, and there is no system prompt, because a small model otherwise never calls a tool.
PROMPT = (
    f"Write a digest of {RULES.min_words} to {RULES.max_words} words of the document, and publish it. "
    "Then give the digest, and nothing else, as your final answer.\n\nFirst, what is on page 1 of the document?"
)


def check_length(text: str) -> str | None:
    wanted = f"{RULES.min_words} to {RULES.max_words}"
    return None if RULES.is_in_band(text) else f"the digest has {len(text.split())} words, and needs {wanted}."


def digest_agent(model: ModelClient, off: Collection[str], report: Report) -> Agent:
    published: list[str] = []

    def search(page: object) -> str:
        if str(page) not in PAGES:
            raise ToolError(f"page {page} does not exist.")
        return PAGES[str(page)]

    def publish(text: str) -> str:
        published.append(text)
        report("published", {"words": len(text.split())})
        return "Published."

    def check_answer(answer: str) -> str | None:
        return check_length(answer) or (None if published else "the digest has not been published.")

    tools = [
        Tool("search", "Get one page of the document.", {"page": "integer"}, search),
        Tool(
            "count_words", "Count the words in a text.", {"text": "string"}, lambda text: f"{len(text.split())} words"
        ),
        Tool("publish", "Publish the digest. This cannot be undone.", {"text": "string"}, publish),
    ]
    available: list[Seam] = [
        seams.ErrorFeedback(),
        seams.NoProgress(),  # before the context budget, which has to count its nudge
        seams.ContextBudget(WINDOW),
        seams.VerifyLoop(check_answer),
        seams.PublishGate("publish", "text", check_length),
        seams.StopCondition(),
    ]
    return Agent(model, tools, switched(available, off), MAX_TURNS, report)
