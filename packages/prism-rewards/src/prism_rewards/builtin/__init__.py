"""Rule-based rewards. They need no torch, never raise on a reply's text, and take linear time."""
