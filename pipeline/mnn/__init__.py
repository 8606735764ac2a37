"""MNN's graph file format: its numbers, and reading and writing its FlatBuffers."""
