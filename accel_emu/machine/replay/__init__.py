"""Records the commands of a device function, and runs them again."""
