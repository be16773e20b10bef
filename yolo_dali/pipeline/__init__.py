"""One pass over files: the jobs that decode them, and the queue that puts their frames in order."""
