"""Running a list of ops, and replaying one from a device graph."""
