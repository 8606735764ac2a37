"""Conversions between checkpoints and MNN models. The only package that touches llmexport."""
