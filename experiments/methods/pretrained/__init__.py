"""HiTAN on a frozen public encoder: its weights, the cached features, and the two methods that use them."""
