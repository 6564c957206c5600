"""Failures that a user can act on. The command line prints their message, without a traceback."""


class SeamtapError(Exception):
    pass


class WrongUsage(SeamtapError):
    """An argument that cannot be right. Exit status 2."""


class DamagedRecording(SeamtapError):
    """A file is not what its writer stored."""


class NewerFormat(SeamtapError):
    """A file was written by a later release."""


class RunLocked(SeamtapError):
    """Another process is writing this run."""


class TooLarge(SeamtapError):
    """Input is past a stated limit."""


class DerivedRun(SeamtapError):
    """A run that was made from another cannot be continued."""
