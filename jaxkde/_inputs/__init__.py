"""What users pass in: read and checked once, then padded to standard sizes."""
