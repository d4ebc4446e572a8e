"""Sampling and scoring, and the data that they hand on."""
