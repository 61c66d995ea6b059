"""What a detector's outputs mean, and what picture it expects."""
