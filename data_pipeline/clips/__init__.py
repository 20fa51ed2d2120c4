"""The quick stage: prepared cases are cropped to clips, which are stored and fed to training. Start at `dataset`."""
