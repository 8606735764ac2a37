"""Compile, read back and emulate graphs. The only package that touches Qualcomm's libraries."""
