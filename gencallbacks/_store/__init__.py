"""A study on disk: a versioned manifest and one safetensors file per run."""
