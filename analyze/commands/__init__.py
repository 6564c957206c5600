"""The commands that read recordings."""

from seamtap.analyze.commands import ablating, analysing, auditing, reading

COMMANDS = [*reading.COMMANDS, *analysing.COMMANDS, *ablating.COMMANDS, *auditing.COMMANDS]
