"""Finds races, asynchronous hazards and undefined values: two passes, and their routines."""
