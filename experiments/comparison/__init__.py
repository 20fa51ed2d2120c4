"""Setting several methods' predictions, ours or another tool's, side by side on the same cases."""
