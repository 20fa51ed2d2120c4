"""The errors that a user can act on."""


class HitanError(Exception):
    """A damaged model file, a setting that cannot work, or training that has diverged. The message says which."""
