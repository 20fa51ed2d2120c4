"""Files in, arrays out: manifests, cines and masks become a cohort of fixed-size clips.

A case passes through `manifest`, `preparation` (which reads `cines`, `masks` and `views`) and `clips`, in that order.

Shapes are annotated but not checked with chex: importing it would load JAX into every worker process and every check.
"""
