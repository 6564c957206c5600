"""Runs agents behind the proxy, and grades what they did."""
