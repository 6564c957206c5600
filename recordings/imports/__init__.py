"""Other tools' trajectories and results, as recordings whose evidence is `imported`."""

FORMATS = ("mini-swe-agent", "swe-agent", "openhands", "atif", "swebench", "table", "reference", "labels")
