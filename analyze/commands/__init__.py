"""The commands that read recordings."""

from seamtap.analyze.commands import ablating, analysing, auditing, deciding, reading

COMMANDS = [*reading.COMMANDS, *analysing.COMMANDS, *ablating.COMMANDS, *deciding.COMMANDS, *auditing.COMMANDS]
