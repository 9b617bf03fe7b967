"""The sums over pairs of rows that a bandwidth search needs, behind one interface."""
