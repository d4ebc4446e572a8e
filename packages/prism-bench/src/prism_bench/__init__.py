"""Tasks, evaluation, tuning and benchmarks for PRISM."""
