"""The slow stage: each cine is decoded once, and its registered frames are cached. Start at `case`."""
