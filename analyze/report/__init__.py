"""The HTML report. `seamtap view` serves the same page."""
