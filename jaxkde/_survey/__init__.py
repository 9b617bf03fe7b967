"""One look at a sample before any kernel is placed: its rounding, atoms, copies and parts."""
