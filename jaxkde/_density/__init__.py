"""What a density estimate can do, on input that has been read and checked."""
