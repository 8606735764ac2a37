"""The files of a pack other than its binaries, and the audit of a pack folder."""
