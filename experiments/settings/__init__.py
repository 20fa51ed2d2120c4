"""The flags of `cv` and `paper`, and the defaults that fill them in. Light to import, so that `--help` is quick."""
