"""The NPU's work as plain data, shared by the compilers and the numerical check."""
