"""The benchmark's tables and figures, and the files that show them."""
