"""Runs `accel-emu generate` on random weights of SmolLM2-135M's shape, with no download."""

import subprocess
import sys
import tempfile
from pathlib import Path

import llama_oracle

SHAPE = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "vocab_size": 49152,
}

with tempfile.TemporaryDirectory() as folder:
    llama_oracle.save(Path(folder), **SHAPE)
    for chips in "14":
        options = ["--prompt", "a", "--chips", chips, "--max-new-tokens", "16", "--json"]
        subprocess.run(
            [sys.executable, "-m", "accel_emu", "generate", folder, *options], check=True
        )
