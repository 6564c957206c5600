"""The cells of the grid, each with the seams that it switches off; and the ways in which the stand-in can behave."""

SEAMS = {
    "s1": "error_feedback",
    "s2": "context_budget",
    "s3": "verify_loop",
    "s4": "publish_gate",
    "s5": "stop_condition",
    "s6": "no_progress",
}
CELLS: dict[str, tuple[str, ...]] = {"full": (), "naive": tuple(SEAMS), **{f"no_{seam}": (seam,) for seam in SEAMS}}
TEMPERAMENTS = ("competent", "repeats_search", "miscounts", "never_finishes")
