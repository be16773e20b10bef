"""The card: its memory and streams, our kernel, and its decode engines."""
