"""Arithmetic and control flow that hold in float32, under `vmap` and on a mesh."""
