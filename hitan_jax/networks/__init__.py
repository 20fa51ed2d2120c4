"""The networks other than HiTAN: its rivals, the detector and DWFN."""
