"""The `dropin` layout: the CPU model's own graph, whose projections go to the NPU while it reads a prompt."""
