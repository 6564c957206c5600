"""The commands that read recordings."""

from seamtap.analyze.commands import analysing, auditing, reading

COMMANDS = [*reading.COMMANDS, *analysing.COMMANDS, *auditing.COMMANDS]
