"""The Tensor Unit: one module for each engine, with its rules and then its effect."""
