"""What users ask for: train, warm start, distil, evaluate and tune."""
