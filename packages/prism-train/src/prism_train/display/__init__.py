"""Showing results: intervals, tables, plots and progress bars."""
