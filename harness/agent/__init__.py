"""The reference agent: a bare model loop, and seams that each add one behaviour to it."""
