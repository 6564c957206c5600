"""{base_url}, {prompt} and the rest, in a command, a variable or a recipe's file."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
PLACES = ("trial", "tree", "home", "study", "repo", "hidden_tests", "out", "python")
FOR_AGENTS = (*PLACES, "files", "base_url", "anthropic_url", "model", "task", "prompt", "prompt_file")
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")


def fill(text: str, values: Mapping[str, str]) -> str:
    """In one pass, so that braces in a prompt stay as they are. So do braces around any other word."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)


def misuses(words: Sequence[str]) -> Iterator[str]:
    for place, word in enumerate(words):
        alone = re.fullmatch(r"(?:[\w-]+=)?\{([\w-]+)\}(?:/\S*)?", word)
        if alone and alone[1] not in FOR_AGENTS and (close := difflib.get_close_matches(alone[1].lower(), FOR_AGENTS)):
            yield f"{{{alone[1]}}} is no placeholder; did you mean {{{close[0]}}}?"
        is_script = place and re.fullmatch(r"-[a-z]*c", words[place - 1])
        if is_script and "prompt" in _PLACEHOLDER.findall(word) and any(map(_is_shell, words[:place])):
            yield (
                "a shell would run {prompt} as code. Pass it as an argument: "
                '["sh", "-c", "agent \\"$1\\"", "sh", "{prompt}"]'
            )


def _is_shell(word: str) -> bool:
    return word.rpartition("/")[2] in _SHELLS
