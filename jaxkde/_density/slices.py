"""Marginals and conditionals of a Gaussian estimate, each again a Gaussian estimate."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._columns.axes import Jacobian
from jaxkde._columns.bounds import folding_gap, folding_ratio, locate
from jaxkde._density.mix import each_block
from jaxkde._density.model import Model
from jaxkde._density.parts import Blocks
from jaxkde._density.pdf import scaled_weights
from jaxkde._inputs.arrays import ArrayLike, numeric, to_device
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.labels import check_columns, column_position, last_axis_labels
from jaxkde._inputs.padding import trim
from jaxkde._kernels import GAUSSIAN
from jaxkde._numerics.factors import FAR, as_matrix, covariance, log_det, whiten
from jaxkde._numerics.linalg import divide, dot, log, triangular_root
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import is_traced, poison

Dims = Hashable | Sequence[Hashable]
_RULED_OUT = 1e6  # In nats.


def marginal(model: Model, frame: Frame, kept: list[int]) -> tuple[Model, Frame]:
    if model.kernel != GAUSSIAN:
        raise model.kernel.cannot("marginal")
    sample, bandwidth = model.sample.take(kept), _part(model.bandwidth, kept)
    if is_traced(model):  # What was wrong with a dropped column is still wrong.
        bandwidth *= poison(model.is_ok(), bandwidth.dtype)
    separable, frame = model.separable or len(kept) == 1, frame.take(kept)
    blocks, atoms = model.blocks and model.blocks.take(kept), model.atoms and model.atoms.take(kept)
    return Model(sample, bandwidth, GAUSSIAN, separable, _jacobian(frame), blocks, atoms), frame


def conditional(model: Model, frame: Frame, dims: Dims, values: ArrayLike) -> tuple[Model, Frame]:
    if model.kernel != GAUSSIAN:
        raise model.kernel.cannot("conditional")
    if model.sample.bounds is not None and not model.separable:
        raise ValueError(
            "conditional needs each bounded column to be uncorrelated with the rest in the "
            "bandwidth; pass a vector bandwidth, or let fit select one."
        )
    given = read_dims(dims, frame)
    kept = [k for k in range(model.d) if k not in given]
    if not kept:
        raise ValueError("conditional must leave at least one column; use pdf for a point.")
    fixed = frame.take(given)
    if isinstance(values, Mapping):
        named = {column_position(k, frame.columns, model.d, "values"): values[k] for k in values}
        if named.keys() != set(given):
            raise ValueError(f"values must name each of dims and no other, not {list(values)}.")
        values = [named[k] for k in given]
    array = numeric(values, "values")
    if array.ndim > 1 or array.size != len(given):
        raise ValueError(f"values must hold one number for each of dims, not shape {array.shape}.")
    check_columns(last_axis_labels(values), fixed.columns, "values")
    working = fixed.to_working(array.reshape(-1))
    fixed.check_strays(working)
    at = fixed.relative(working, model.bandwidth.dtype)
    *per_row, bandwidth, blocks, ok = _condition(
        model.padded(1, at), at, given=tuple(given), kept=tuple(kept)
    )
    if not is_traced(ok) and not ok:
        raise ValueError(f"values must be finite and within any bounds, not {array.tolist()}.")
    bounds = model.sample.bounds
    arrays = jax.tree.map(lambda array: trim(array, (len(model.sample.rows),)), per_row)
    fields = dict(zip(("rows", "weights", "log_weights"), arrays, strict=True))
    frame, bounds = frame.take(kept), bounds and bounds.take(kept)
    sample = dataclasses.replace(model.sample, **fields, bounds=bounds, given=None)
    atoms = model.atoms and model.atoms.take(kept)
    return Model(
        sample, bandwidth, GAUSSIAN, model.separable, _jacobian(frame), blocks, atoms
    ), frame


def _jacobian(frame: Frame) -> Jacobian | None:
    return jax.tree.map(to_device, frame.jacobian)


@compiled("given", "kept")
def _condition(
    model: Model, at: Array, *, given: tuple[int, ...], kept: tuple[int, ...]
) -> tuple[Array, Array, Array, Array, Blocks | None, Array]:
    """The rows, their weights and the logs of those; the one H; any blocks; and if all is well."""
    x, _, bounds, _, ok = model.cleaned()
    box = bounds and bounds.take(list(given))
    ok &= jnp.isfinite(at).all() & (box is None or box.contain(at[:, None])[0])
    of_kernels = functools.partial(_of_kernels, at[:, None] * poison(ok, x.dtype), given, kept)
    rows, logs, root = of_kernels(dataclasses.replace(model, blocks=None))
    if (blocks := model.blocks) is not None:
        log_shares, (centres, each, roots) = each_block(lambda block, _: of_kernels(block), model)
        each += log_shares[:, None]
        top = jax.lax.stop_gradient(each.max())
        each -= top + jnp.log(jnp.exp(each - top).sum())
        unit, widening = blocks.unit[np.array(kept)], blocks.widening[:, np.array(kept)]
        H = jax.vmap(covariance)(divide(roots, unit[None, :, None]))
        H = jnp.where(blocks.used[:, None, None], H, np.eye(len(kept), dtype=x.dtype)[None])
        blocks = Blocks(blocks.part, H, unit, blocks.row, centres, each, widening)
        rows, logs = _by_row(blocks, rows)
    logs -= jax.lax.stop_gradient(logs.max())
    weights = jnp.where(logs == -jnp.inf, 0, jnp.maximum(jnp.exp(logs), jnp.finfo(x.dtype).tiny))
    return rows, weights, logs, root[0, 0] if len(kept) == 1 else covariance(root), blocks, ok


def _of_kernels(
    at: Array, given: tuple[int, ...], kept: tuple[int, ...], model: Model
) -> tuple[Array, Array, Array]:
    """Each kernel moves along its regression line, and is weighted by its density at `at`."""
    x, _, bounds, factor, _ = cleaned = model.cleaned()
    order, g = np.array(given + kept), len(given)
    box, x, factor = bounds and bounds.take(list(given)), x[order], as_matrix(factor)[order]
    ruled_out, stays = jnp.array(False), jnp.array(False)
    if model.atoms is not None:
        # At an atom only its own rows count, and that column then says no more. Elsewhere, the
        # rows of a spike do not.
        atoms = model.atoms.take(list(given))
        exact, stays = atoms.hold(at), model.atoms.take(list(kept)).hold(x[g:])
        ruled_out = jnp.where(exact, x[:g] != at, atoms.hold(x[:g], spikes_only=True)).any(0)
        apart = jnp.concatenate([exact[:, 0], jnp.zeros(len(kept), bool)])
        factor = jnp.concatenate([jnp.where(apart[:, None], 0, factor), jnp.diag(apart)], 1)
    root = triangular_root(factor)

    def log_kernel(x: Array, scale: Array | float) -> Array:
        """At `at`, for rows that share a scale, but for a constant."""
        (u, foldings), (_, own) = (locate(y, at, scale * root[:g, :g], box) for y in (x, at))
        logs = -(u**2).sum(0) / 2 - g * jnp.log(scale)
        if foldings:
            logs += (jnp.log(folding_ratio(foldings, own)) - folding_gap(foldings, own) / 2)[:, 0]
        return logs

    if (scales := model.cleaned_scales(cleaned)) is None:
        logs = log_kernel(x[:g], 1.0)
    else:
        logs = jax.vmap(log_kernel, (1, 0))(x[:g, :, None], scales)[:, 0]
    w, faintness = scaled_weights(model, cleaned)
    logs += log(jnp.where(w == 0, 1, w)) + (0 if faintness is None else faintness)
    # Not −inf, so that some kernel is left where the values name atoms that no row has together.
    logs = jnp.where(w == 0, -jnp.inf, logs - log_det(root[:g, :g]) - _RULED_OUT * ruled_out)
    lead = jnp.clip(whiten(root[:g, :g], x[:g] - at), -FAR, FAR)
    centres = x[g:] - jnp.where(stays, 0, dot(root[g:, :g], lead))
    return centres.T, logs, root[g:, g:] / model.typical_scale


def _by_row(blocks: Blocks, rows: Array) -> tuple[Array, Array]:
    """Each row at the centre of its heaviest kernel, and the log of the weight of them all."""
    n, logs = len(rows), blocks.log_weights.ravel()
    row = jnp.where((blocks.row.ravel() < 0) | (logs == -jnp.inf), n, blocks.row.ravel())
    top = jnp.full(n + 1, -jnp.inf, logs.dtype).at[row].max(jax.lax.stop_gradient(logs))
    total = jnp.zeros_like(top).at[row].add(jnp.exp(jnp.where(row < n, logs - top[row], 0)))
    number = jnp.where(logs == top[row], jnp.arange(len(logs)), 0)
    heaviest = jnp.zeros(n + 1, number.dtype).at[row].max(number)[:n]
    absent = total[:n] == 0
    rows = jnp.where(absent[:, None], rows, blocks.centres.reshape(len(logs), -1)[heaviest])
    return rows, top[:n] + jnp.log(jnp.where(absent, 1, total[:n]))


def _part(bandwidth: Array, kept: list[int]) -> Array:
    if bandwidth.ndim == 0:
        return bandwidth
    if len(kept) == 1:
        return bandwidth[kept[0]] if bandwidth.ndim == 1 else jnp.sqrt(bandwidth[kept[0], kept[0]])
    return bandwidth[np.ix_(*[kept] * bandwidth.ndim)]


def read_dims(dims: Any, frame: Frame) -> list[int]:
    d, names = frame.origin.shape[1], frame.columns
    one = isinstance(dims, str) or not np.iterable(dims)
    one = one or (isinstance(dims, tuple) and dims in (names or ()))  # As in a MultiIndex.
    listed = [dims] if one else list(dims)
    keys = [key.item() if isinstance(key, np.ndarray | Array) else key for key in listed]
    positions = [column_position(key, names, d, "dims") for key in keys]
    if not positions or len(set(positions)) < len(positions):
        raise ValueError(f"dims must name at least one column, and none twice, not {dims!r}.")
    return positions
