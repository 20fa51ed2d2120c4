"""The folders and files that commands write, and how they are read back."""
