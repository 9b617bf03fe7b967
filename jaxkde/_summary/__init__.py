"""What the rows show before any kernel is placed on them: their spread, and their ties."""
