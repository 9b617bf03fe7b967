"""Sums of a kernel over pairs of points. Only this package knows about tiles and platforms."""
