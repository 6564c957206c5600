"""What a summary reads from a run, beside its behaviour."""
