"""From flags to a checked plan, and from a plan to a finished run folder."""
