"""What a detector's outputs mean, and what image it expects."""
