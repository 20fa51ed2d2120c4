"""Metrics, and how far they can be trusted. Patients, not cases, are the independent unit throughout."""
