"""The Vector engine."""
