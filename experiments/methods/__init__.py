"""Everything that `--model` can name, behind the one interface of `interface.py`."""
