"""Work that depends on the frames alone, done ahead of a loop that takes one frame at a time."""
