"""What an agent did: its calls as threads of steps, and the stalls among them.

Everything here is incremental and free of numpy, so the same code can follow a run while it is recorded.
"""
