"""What a shell command does, as far as its words tell."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import filterfalse
from typing import Literal, NamedTuple

from seamtap.analyze.behaviour import agents
from seamtap.recordings.diffs import patched_files

Kind = Literal["read", "search", "edit", "test", "command", "finish"]

_MAX_COMMAND = 200_000
_MAX_WORDS = 50
_SUBSTITUTION = re.compile(r"\$\(([^()]+)\)")
_PATH = re.compile(r"[\w./@~+][\w./@~+-]*")
_NOT_A_PROGRAM = re.compile(r"\w+=|-|\d+[smh]?$")
_IN_PLACE = re.compile(r"-[a-zA-Z]*i|--in-place")
_HEREDOC = re.compile(r"""<<-?\s*["']?(\w+)["']?""")
_TOKEN = re.compile(r"""[0-9&]?>>?&?|<+|[;&|\n()]+|(?:[^\s;&|<>()'"\\]++|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""", re.S)
_SCRIPT_WRITES = re.compile(r"""open\([^()\n]{0,200}["'][wa][bt+]?["']|\.write_text\(|writeFileSync\(""")
_QUOTED_PATH = re.compile(r"""["']([\w./-]{1,200}\.[A-Za-z]{1,5})["']""")
_CHECKING_SCRIPT = re.compile(r"test|repro|verify|check", re.I)

_PREFIXES = {"sudo", "time", "env", "nohup", "exec", "xargs", "npx", "do", "then", "else", "{", "!", "timeout"}
_RUNNERS = {"uv", "poetry", "pipenv", "conda", "bundle", "hatch"}
_READERS = {"cat", "head", "tail", "less", "more", "nl", "bat", "sed", "awk", "wc", "diff"}
_SEARCHERS = {"grep", "egrep", "rg", "ag", "ack", "find", "fd", "ls", "tree", "pwd", "which"}
_TESTERS = {
    "pytest",
    "py.test",
    "tox",
    "nox",
    "nosetests",
    "unittest",
    "jest",
    "vitest",
    "mocha",
    "rspec",
    "ctest",
    "phpunit",
}
_BUILDERS = {"go", "cargo", "npm", "yarn", "pnpm", "bun", "make", "mvn", "gradle", "gradlew", "dotnet", "mix", "swift"}
_INTERPRETERS = {"python", "node", "ruby", "bash", "sh", "perl", "php", "java"}
_WAITERS = {"sleep", "wait", "watch", "ps", "pgrep", "jobs", "squeue"}
_GIT: dict[str, Kind] = {
    **dict.fromkeys(("diff", "show", "log", "status", "blame"), "read"),
    **dict.fromkeys(("grep", "ls-files"), "search"),
    **dict.fromkeys(("apply", "checkout", "restore", "stash", "reset", "revert", "mv"), "edit"),
}
_RANK: list[Kind] = ["finish", "edit", "test", "command", "search", "read"]


class Effect(NamedTuple):
    kind: Kind
    files: tuple[str, ...] = ()
    runs_code: bool = False  # which is how an agent validates an edit
    waits: bool = False


_SEARCH = Effect("search")


def effect_of(command: str) -> Effect:
    """The most consequential of the command's parts decides its kind."""
    command = command[:_MAX_COMMAND]
    first = command.partition("\n")[0].split(None, 3)
    if first and first[0] in agents.SHELL_TOOLS:  # the lines after it are its text, not commands
        return _own_tool(first)
    script = _without_heredocs(command)
    if "echo" in script and agents.FINISHING_COMMAND.search(script):
        return Effect("finish")
    parts = list(_parts(script, command))
    if len(parts) == 1 and len(parts[0].files) < 2:  # as most commands are
        return parts[0]
    kinds = {part.kind for part in parts} or {"command"}
    kind = next(kind for kind in _RANK if kind in kinds)
    files = tuple(dict.fromkeys(name for part in parts if part.kind == kind for name in part.files))
    waits = any(part.waits for part in parts) and kind not in ("edit", "test")
    return Effect(kind, files, any(part.runs_code for part in parts), waits or not command.strip())


def programs_in(command: str, depth: int = 0) -> Iterator[list[str]]:
    """Each program that a command line runs, with its arguments. `sudo curl x` gives both, as does `sh -c`."""
    words: list[str] = []
    script = _without_heredocs(command[:_MAX_COMMAND])
    for token in [*_TOKEN.findall(script), ";"]:
        if token[0] not in ";&|\n()" or ">" in token:
            words.append(token.strip("'\""))
            for inner in _SUBSTITUTION.findall(token) if token[0] == '"' and depth < 5 else ():
                yield from programs_in(inner, depth + 1)
            continue
        for place, word in enumerate(words):
            name, rest = word.rpartition("/")[2], words[place + 1 : place + _MAX_WORDS]
            if not _NOT_A_PROGRAM.match(word):
                yield [word, *rest]
                if name in ("sh", "bash") and len(rest) > 1 and rest[0] in ("-c", "-lc") and depth < 5:
                    yield from programs_in(rest[1], depth + 1)
                if not (name in _PREFIXES | _RUNNERS | {"run", "if", "while"} or rest[:1] == ["-m"]):
                    break
        words = []
    for inner in re.findall(r"`([^`]+)`", re.sub(r"'[^']*'", "", script)) if depth < 5 else ():
        yield from programs_in(inner, depth + 1)


def _own_tool(words: list[str]) -> Effect:
    if words[0] == "str_replace_editor":
        return Effect("read" if words[1:2] == ["view"] else "edit", tuple(words[2:3]))
    kind = next(kind for kind in _RANK if kind == agents.TOOLS[words[0]])
    return Effect(kind, _paths(words[1:2]) if words[0] in ("open", "create") else ())


def _without_heredocs(command: str) -> str:
    if "\n" not in command and "#" not in command:
        return command
    kept, end = [], None
    for line in command.split("\n"):
        if end is not None:
            end = None if line.strip() == end else end
        elif not line.lstrip().startswith("#"):
            kept.append(line)
            end = found[1] if "<<" in line and (found := _HEREDOC.search(line)) else None
    return "\n".join(kept).replace("\\\n", " ")


def _parts(script: str, whole: str) -> Iterator[Effect]:
    words: list[str] = []
    redirect, is_piped = "", False
    for token in [*_TOKEN.findall(script), ";"]:
        if token[0] not in ";&|\n()<>0123456789" and not redirect:
            words.append(token.strip("'\""))
        elif token[0] in ";&|\n()" and ">" not in token:
            effect = _program(words, whole)
            if effect and not (is_piped and effect.kind in ("read", "search", "command")):  # a filter
                yield effect
            words, redirect, is_piped = [], "", token == "|"
        elif token.rstrip("&").endswith((">", "<")) and token[0] in "0123456789&<>":
            redirect = token
        elif redirect:
            target = token.strip("'\"")
            if redirect in (">", ">>") and not target.startswith("/dev/") and not target.endswith((".log", ".out")):
                # A script that rewrites files is how many agents edit them.
                yield Effect("edit", (target, *(_rewritten_files(whole))))
            redirect = ""
        else:
            words.append(token.strip("'\""))


def _writes(script: str) -> bool:
    return ("open(" in script or "write" in script) and _SCRIPT_WRITES.search(script) is not None


@lru_cache(maxsize=1)  # asked once for each part of a command
def _rewritten_files(script: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_QUOTED_PATH.findall(script)))[:20] if _writes(script) else ()


def _paths(words: list[str]) -> tuple[str, ...]:
    return tuple(filterfalse(str.isdecimal, filter(_PATH.fullmatch, words)))


def _program(words: list[str], whole: str) -> Effect | None:
    start = 0
    while start < len(words):
        if words[start] in _RUNNERS and words[start + 1 : start + 2] in (["run"], ["exec"]):
            start += 1
        elif words[start] not in _PREFIXES and not _NOT_A_PROGRAM.match(words[start]):
            break
        start += 1
    if start >= len(words) or words[start] in (
        "cd",
        "export",
        "source",
        ".",
        "set",
        "echo",
        "printf",
        "true",
        "done",
        "fi",
    ):
        return None
    program, arguments = words[start].rpartition("/")[2].rstrip("0123456789."), words[start + 1 :]
    if program in _SEARCHERS:
        return _SEARCH
    operands = [word for word in arguments if word[:1] != "-"]
    if program in ("sed", "perl") and any(map(_IN_PLACE.match, arguments)):
        return Effect("edit", _paths([word for word in operands if word and not word.startswith("s/")][-1:]))
    if program in ("apply_patch", "applypatch", "patch") or (program == "git" and operands[:1] == ["apply"]):
        return Effect("edit", patched_files(whole))
    if program in ("tee", "touch", "mv", "cp") and not any(word.endswith(".log") for word in operands):
        return Effect("edit", _paths(operands[-1:]))
    if program == "git":
        return Effect(
            _GIT.get(operands[0], "command") if operands else "command", _paths([w for w in operands[1:] if "." in w])
        )
    if program in _READERS:
        files = _paths(operands[1:] if program in ("sed", "awk") else operands)
        return Effect("read", files, waits=program == "tail" and any(name.endswith((".log", ".out")) for name in files))
    if program in _TESTERS or (program in _BUILDERS and any(word.startswith(("test", "check")) for word in operands)):
        return Effect("test", runs_code=True)
    if program in _INTERPRETERS or "/" in words[start]:
        return _code(program, arguments, operands, whole)
    return Effect("command", waits=program in _WAITERS or (program != "git" and "status" in operands[:2]))


def _code(program: str, arguments: list[str], operands: list[str], whole: str) -> Effect:
    is_inline = not operands or "-c" in arguments[:2] or "-e" in arguments[:2]
    if (
        program in ("bash", "sh")
        and len(arguments) == 2
        and arguments[0] in ("-c", "-lc")
        and len(arguments[1]) < len(whole)
    ):
        return effect_of(arguments[1]) if whole.count(" -c ") + whole.count(" -lc ") < 10 else Effect("command")
    if is_inline and program in _INTERPRETERS:
        if _writes(whole):
            return Effect("edit", _rewritten_files(whole))
        return Effect("command", runs_code=True)
    if operands[:1] == ["pip"]:
        return Effect("command")
    script = [operands[0].rpartition("/")[2] if program in _INTERPRETERS else program, *operands[1:2]]
    return Effect("test" if _CHECKING_SCRIPT.search(script[0]) or script[1:] == ["test"] else "command", runs_code=True)
