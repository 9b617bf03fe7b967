"""Choosing a bandwidth. `search.py` has the flow, and `criteria/` a file for each criterion."""
