"""Indexes and column names are checked against the data's, and boxes are read as they are meant."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import jaxkde
from jaxkde import empirical, fit

ROWS = np.random.default_rng(0).random((40, 3)) + np.array([0, 5, 20])
FRAME = pd.DataFrame(ROWS, columns=list("abc"))
W = pd.Series(np.arange(1.0, 41))
BY_ROW = {
    "pdf": lambda x, w: jaxkde.pdf(0.5, x, 0.1, weights=w),
    "counts": lambda x, w: fit(x, 0.1, counts=w).pdf(0.5),
    "lscv": lambda x, w: jaxkde.lscv(x, 0.1, weights=w),
    "ecdf": lambda x, w: jaxkde.ecdf(0.5, x, weights=w),
    "mean": lambda x, w: empirical.mean(x, weights=w),
    "median": lambda x, w: empirical.median(x, weights=w),
    "ecdf_band": lambda x, w: jaxkde.ecdf_band(0.5, x, mask=w > 9).upper,
    "dkw_test": lambda x, w: jaxkde.dkw_test(x, lambda x: x, mask=w > 9).statistic,
    "mixture": lambda x, w: jaxkde.theory.NormalMixture(w, x, np.ones(40)).pdf(0.5),
}


@pytest.mark.parametrize("name", BY_ROW)
def test_an_index_in_another_order_is_refused(name):
    call, x = BY_ROW[name], FRAME.a
    expected = call(x.to_numpy(), W.to_numpy())
    for w in W[::-1], W.set_axis(W.index + 1), W[::-1].to_xarray():
        with pytest.raises(ValueError, match="index of"):
            call(x, w)
    with pytest.raises(ValueError, match="index of"):
        call(x.sort_values(), W)
    dated = x.set_axis(pd.date_range("2020", periods=40))
    for pair in (x, W), (x[::-1], W[::-1]), (dated, W), (x, pl.Series(W)), (x.to_xarray(), W):
        assert_allclose(call(*pair), expected, rtol=1e-5)


def test_weights_and_counts_are_checked_against_each_other():
    with pytest.raises(ValueError, match="index of counts is not that of weights"):
        fit(ROWS, 1.0, weights=W, counts=W[::-1])


def test_values_for_columns_in_another_order_are_refused():
    kde, low, high = fit(FRAME, 0.3), FRAME.min(), FRAME.max()
    other = FRAME[["b", "a", "c"]]
    for call in [
        lambda: kde.pdf(other.iloc[0]),
        lambda: kde.pdf([FRAME.iloc[0], other.iloc[0]]),
        lambda: kde.pdf(xr.DataArray(other)),
        lambda: kde.pdf(FRAME.rename(columns={"c": "z"})),
        lambda: kde.conditional(["a", "b"], low[["b", "a"]]),
        lambda: kde.grid(4, (low[::-1], high[::-1])),
        lambda: kde.grid(pd.Series({"c": 2, "b": 3, "a": 4})),
        lambda: fit(FRAME, 0.3, bounds=(low[::-1] - 99, np.inf)),
        lambda: fit(FRAME, 0.3, bounds=other.agg(["min", "max"])),
        lambda: fit(FRAME, other.std()),
        lambda: fit(FRAME, FRAME.cov().set_axis(list("bac"))),
        lambda: fit(FRAME, floor=other.std()),
        lambda: fit(FRAME, init=other.cov()),
    ]:
        with pytest.raises(ValueError, match="in the order"):
            call()
    expected = kde.conditional([0, 1], [0.2, 5.7]).pdf(20.5)
    for values in pd.Series({"a": 0.2, "b": 5.7}), {"b": 5.7, "a": 0.2}, pd.Series([0.2, 5.7]):
        assert kde.conditional(["a", "b"], values).pdf(20.5) == expected
    assert_array_equal(kde.pdf(pd.DataFrame(ROWS)), kde.pdf(FRAME))


def test_a_number_that_is_one_columns_name_and_anothers_position():
    kde = fit(FRAME.set_axis([1, 2, 3], axis=1), 0.3)
    for call in lambda: kde.marginal(1), lambda: kde.conditional(2, 5.5):
        with pytest.raises(ValueError, match="ambiguous"):
            call()
    with pytest.raises(ValueError, match="ambiguous"):
        fit(FRAME.set_axis([1, 2, 3], axis=1), 0.3, bounds={1: (0, None)})
    with pytest.raises(ValueError, match="ambiguous"):
        fit(FRAME.set_axis(list("aab"), axis=1), 0.3).marginal("a")
    for dim, k in (0, 0), (3, 2), (-2, 1):
        assert kde.marginal(dim).pdf(ROWS[0, k]) == jaxkde.pdf(ROWS[0, k], ROWS[:, k], 0.3)
    assert "(1)" in repr(fit(pd.DataFrame(ROWS), 0.3).marginal(1))


def test_labels_that_are_also_names_of_attributes():
    series = pd.Series([0.0, 1.0, 2.0, 3.0], index=["columns", "dtypes", "weak_type", "indexes"])
    assert_array_equal(
        jaxkde.pdf(series, series, 1.0, weights=series),
        jaxkde.pdf(series.to_numpy(), series.to_numpy(), 1.0, weights=series.to_numpy()),
    )


def test_xarray_and_a_multiindex():
    expected = jaxkde.pdf(5.5, ROWS[:, 1], 0.3)
    assert fit(xr.DataArray(ROWS, name="field"), 0.3).marginal(1).pdf(5.5) == expected
    assert fit(xr.DataArray(FRAME, name="field"), 0.3).marginal("b").pdf(5.5) == expected
    columns = pd.MultiIndex.from_tuples([("x", 1), ("x", 2), ("y", 1)])
    assert fit(FRAME.set_axis(columns, axis=1), 0.3).marginal(("x", 2)).pdf(5.5) == expected


def test_the_index_of_points_is_not_read(monkeypatch):
    points = FRAME.a.set_axis(pd.date_range("2020", periods=40))
    kde = fit(FRAME.a, 0.3)
    monkeypatch.setattr(pd.DatetimeIndex, "__iter__", None)
    assert_array_equal(kde.pdf(points), kde.pdf(ROWS[:, 0]))


@pytest.mark.parametrize(
    "bounds",
    [
        {"a": (0, 1), "b": (5, None)},
        {-2: [5, np.inf], 0: np.array([0, 1]), "c": None},
        ([0, 5, None], [1, None, None]),
        [(0, 1), (5, None), (None, None)],
        pd.Series({"b": (5, None), "a": (0, 1)}),
        pd.DataFrame({"low": [5, 0], "high": [np.inf, 1]}, index=["b", "a"]),
    ],
    ids=["names", "positions", "sides", "pairs", "Series", "DataFrame"],
)
def test_ways_to_write_bounds(bounds):
    kde = fit(FRAME, 0.3, bounds=bounds)
    plain = [0, 5, -np.inf], [1, np.inf, np.inf]
    assert_array_equal(kde.pdf(FRAME), jaxkde.pdf(ROWS, ROWS, 0.3, bounds=plain))
    assert "bounds: a in [0, 1], b in [5, inf]\n" in f"{kde}\n"


def test_a_traced_side_bounds_only_its_own_column():
    def at_edge(low):
        return jaxkde.pdf([0.1, 5.5], ROWS[:, :2], 0.3, bounds={0: (low, None)})

    assert_allclose(jax.jit(at_edge)(0.0), at_edge(0.0), rtol=1e-6)
    assert_allclose(jaxkde.pdf(0.0, [0.0], 1.0, bounds=(0, None)), 2 * 0.39894, rtol=1e-4)


def test_a_list_for_two_columns_is_read_in_the_one_way_that_holds_the_data():
    box = [(0, 1), (5, 10)]
    for written in box, np.array(box):
        with pytest.raises(ValueError, match="ambiguous"):
            fit([[0.5, 6.0]], 0.3, bounds=written)
    with pytest.raises(ValueError, match="ambiguous"):
        jax.jit(lambda x: fit(x, 0.3, bounds=box))(np.ones((1, 2)))
    with pytest.raises(ValueError, match="ambiguous"):
        fit([[0.5, 6.0]], 0.3).grid(limits=box)
    assert fit([[3.0, 6.0]], 0.3).grid(4, box).axes[0][-1] == 5
    assert "0 in [0, 5], column 1 in [1, 10]" in repr(fit([[0.5, 6.0]], 0.3, bounds=tuple(box)))
    assert "0 in [0, 5], column 1 in [1, 10]" in repr(fit([[3.0, 6.0]], 0.3, bounds=box))
    assert "0 in [0, 9], column 1 in [5, 10]" in repr(fit([[8, 6]], 1, bounds=[(0, 9), (5, 10)]))


def test_limits_by_column_and_with_open_sides():
    kde = fit(FRAME[["a", "b"]], 0.3)
    whole, part = kde.grid(8), kde.grid(8, {"b": (5.2, None)})
    assert_array_equal(part.axes[0], whole.axes[0])
    assert_allclose(np.asarray(part.axes[1])[[0, -1]], [5.2, whole.axes[1][-1]], rtol=1e-6)
    beyond = np.asarray(kde.grid(8, {"a": (50, None)}).axes[0])
    assert 50 == beyond[0] < beyond[-1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(FRAME, 1.0, bounds={"z": (0, 1)}), r"among \['a', 'b', 'c'\]"),
        (lambda: fit(FRAME, 1.0, bounds={"a": (0, 1), 0: (0, 2)}), "twice"),
        (lambda: fit(FRAME, 1.0, bounds={"a": 0}), "dict of"),
        (lambda: fit(FRAME, 1.0).conditional("a", {"b": 1}), "each of dims"),
        (lambda: fit(FRAME, "scott"), "'normal'"),
        (lambda: jaxkde.dkw_test(FRAME.a, FRAME.b), "ks_2samp"),
    ],
)
def test_errors_name_what_to_use(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
