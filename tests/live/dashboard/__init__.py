"""The dashboard in a real browser. This is a package, so that its one browser ends with its last test."""
