"""Live sources: one thread per camera keeps its newest pictures ready."""
