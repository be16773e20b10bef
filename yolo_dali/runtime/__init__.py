"""Threads, forks, limits and other matters of the process; and the errors and checks that all parts share."""
