"""The digest task, its stand-in model, and the grid of cells that `seamtap demo` runs."""
