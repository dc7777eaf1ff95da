"""Issues real TMA instructions on sm_90, and records what they did for the CPU to replay."""
