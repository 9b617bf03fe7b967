"""Exact sums over pairs: one reduction, one schedule, and the kernel sums built on them."""
