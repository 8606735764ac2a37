"""Conversions between checkpoints, GGUF files and MNN models. The only package that imports llmexport."""
