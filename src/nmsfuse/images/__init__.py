"""Images: reading, letterboxing and drawing."""
