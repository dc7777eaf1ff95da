"""The `accel-emu` command."""
