"""What users write in recipes and flags. It is checked without importing torch, so that a typo is found at once."""
