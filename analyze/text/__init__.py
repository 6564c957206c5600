"""Rows, runs and scorecards as text for a person."""
