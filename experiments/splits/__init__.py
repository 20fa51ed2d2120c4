"""Which cases each fold trains, validates and tests on."""
