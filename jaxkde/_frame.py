"""A `Grid` that version 0.1.0 pickled names its frame by this path."""

from jaxkde._inputs.frame import Frame

__all__ = ["Frame"]
