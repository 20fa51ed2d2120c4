"""The commands, where cohorts and networks meet."""
