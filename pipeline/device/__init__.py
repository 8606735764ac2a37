"""Try a pack on a phone, through adb and MNN's own runner."""
