"""MNN's side: its file format, reading a download, a pack's driver, and running them."""
