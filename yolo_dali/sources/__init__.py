"""Paths, lists, bytes and addresses become ordered sources."""
