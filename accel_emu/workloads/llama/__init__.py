"""Llama-family language models, tensor-parallel over the chips."""
