"""Recordings in, rows out. Nothing here opens a socket or sees an agent."""
