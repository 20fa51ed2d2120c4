"""Many runs on one cohort: sweeps, and the paper's tables and figures."""
