"""One pass: routing and fallback, the DALI stage, and the ordered queue."""
