"""Dtypes, mappings and copy plans: arithmetic that touches no data."""
