"""Runs cube kernels on the CPU: a plane is a coroutine whose units are the lanes of vectors."""
