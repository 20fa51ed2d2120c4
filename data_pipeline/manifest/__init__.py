"""The manifest: from a spreadsheet's cells to cases that are checked against their files. Start at `loading`."""
