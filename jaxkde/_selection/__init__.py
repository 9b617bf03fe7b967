"""Choosing a bandwidth: criteria, the optimiser loop, the guard and its plug-in fallback."""
