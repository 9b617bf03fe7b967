"""Sums in linear time, on a regular lattice."""
