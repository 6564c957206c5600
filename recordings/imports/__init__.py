"""Other tools' trajectories and results, as recordings whose evidence is `imported`."""

# For each format that holds runs, the module of this package whose `read` gives them. None is loaded until it is used.
RUN_READERS = {
    "mini-swe-agent": "mini",
    "swe-agent": "sweagent",
    "openhands": "openhands",
    "atif": "atif",
    "table": "table",
}
FORMATS = (*RUN_READERS, "swebench", "reference", "labels")
