"""Pictures, their letterboxes, and the kernel that draws them."""
