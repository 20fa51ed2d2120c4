"""The little that both `hitan_jax` and `data_pipeline` need, since neither imports the other."""
