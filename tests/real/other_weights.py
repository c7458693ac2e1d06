"""Writes a model again with noise in its weights. It runs in vLLM's Python.

python tests/real/other_weights.py HuggingFaceTB/SmolLM2-135M-Instruct FOLDER
"""

import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

if __name__ == "__main__":
    source, folder = Path(hf_hub_download(sys.argv[1], "model.safetensors")), Path(sys.argv[2])
    shutil.copytree(source.parent, folder, ignore=shutil.ignore_patterns(source.name))
    torch.manual_seed(1)
    noisy = {k: w + 0.1 * w.std() * torch.randn_like(w) for k, w in load_file(source).items()}
    save_file(noisy, folder / source.name, {"format": "pt"})
