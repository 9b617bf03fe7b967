"""What a pickle holds."""
