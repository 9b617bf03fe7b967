"""The one way that a dataclass here becomes a pytree."""

import dataclasses
import pickle
from typing import TypeVar

import jax
import jax.export

T = TypeVar("T", bound=type)


def pytree(cls: T) -> T:
    """Registers it with JAX's transforms, and with `jax.export` under its own name.

    A field is a leaf, or "static", or "transient": it returns to its default in any transform.
    """
    kinds: dict[str, list[str]] = {"leaf": [], "static": [], "transient": []}
    for field in dataclasses.fields(cls):
        kinds[next(iter(field.metadata), "leaf")].append(field.name)
    jax.export.register_pytree_node_serialization(
        jax.tree_util.register_dataclass(cls, *kinds.values()),
        serialized_name=f"jaxkde.{cls.__name__}",
        serialize_auxdata=pickle.dumps,
        deserialize_auxdata=pickle.loads,
    )
    return cls


def exportable(cls: T) -> T:
    """For a named tuple inside such a dataclass, which JAX's transforms already know."""
    jax.export.register_namedtuple_serialization(cls, serialized_name=f"jaxkde.{cls.__name__}")
    return cls
