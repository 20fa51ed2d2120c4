"""Each benchmark times us beside our peers, on the same work and in the same run."""
