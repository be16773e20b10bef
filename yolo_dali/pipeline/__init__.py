"""Pictures become model inputs, through DALI."""
