"""Running a profile: what to compute, as cells that are cached by their config."""
