"""Studies: every harness, model, task and repetition, under the same serving, metering and grading."""
