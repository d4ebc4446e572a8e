"""The processes of a run: what they share, and how they stop together."""
