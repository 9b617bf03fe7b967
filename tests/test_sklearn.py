"""The estimators, by scikit-learn's own checks and in its tools."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, model_selection, neighbors, pipeline, preprocessing
from sklearn.utils.estimator_checks import check_estimator

import jaxkde
from jaxkde.sklearn import KDEClassifier, KernelDensity

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize("estimator", [KernelDensity, KDEClassifier])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_the_standard_checks(estimator):
    check_estimator(estimator())


def test_a_given_bandwidth_agrees_with_scikit_learn(rng):
    X, w = rng.normal(size=(50, 2)), rng.random(50)
    ours, theirs = (
        kind(bandwidth=0.4).fit(X, sample_weight=w)
        for kind in (KernelDensity, neighbors.KernelDensity)
    )
    assert_allclose(ours.score_samples(X), theirs.score_samples(X), rtol=1e-5)
    assert_allclose(ours.score(X), theirs.score(X), rtol=1e-5)
    assert_array_equal(ours.sample(5, random_state=1), ours.sample(5, random_state=1))
    assert jaxkde.sklearn.KernelDensity is KernelDensity


def test_the_classifier_follows_bayes_rule(rng):
    X, y = rng.normal(size=(30, 2)), np.array(["a"] * 10 + ["b"] * 20)
    joint = np.c_[10 * jaxkde.pdf(X, X[:10], 0.5), 20 * jaxkde.pdf(X, X[10:], 0.5)]
    model = KDEClassifier(0.5).fit(X, y)
    assert_allclose(model.predict_proba(X), joint / joint.sum(1, keepdims=True), rtol=1e-4)
    compact = KDEClassifier(0.5, kernel="biweight").fit(X, y)
    assert_allclose(compact.predict_proba([[99, 99]]), [[1 / 3, 2 / 3]], rtol=1e-5)


@slow
def test_a_search_over_a_pipeline_keeps_the_column_names():
    X, y = datasets.load_iris(return_X_y=True, as_frame=True)
    for last in KernelDensity(), KDEClassifier():
        steps = [
            ("scale", preprocessing.StandardScaler().set_output(transform="pandas")),
            ("kde", last),
        ]
        folds = model_selection.KFold(3, shuffle=True, random_state=0)
        search = model_selection.GridSearchCV(
            pipeline.Pipeline(steps), {"kde__adjust": [1, 20]}, cv=folds
        )
        fitted = search.fit(X, y).best_estimator_[-1]
        assert list(fitted.feature_names_in_) == list(X)
        if isinstance(last, KernelDensity):
            assert (fitted.adjust, fitted.kde_.columns) == (1, tuple(X))
    assert search.best_score_ > 0.93


@slow
def test_named_options_constant_columns_and_tiny_classes(rng):
    X = pd.DataFrame(
        {"price": rng.lognormal(size=103), "flag": np.r_[np.zeros(50), rng.random(53)]}
    )
    y = np.r_[np.zeros(50), np.ones(52), 2]
    model = KDEClassifier(column_transform={"price": "log"}).fit(X, y)
    assert "log of price" in repr(model.kdes_[0])
    assert model.score(X, y) > 0.9


@slow
def test_classes_of_any_size_share_their_programs(rng, compiled):
    def train(sizes):
        y = np.repeat(range(len(sizes)), sizes)
        X = rng.random((len(y), 2))
        KDEClassifier().fit(X, y).predict(X[:16])

    train([100])
    KDEClassifier().fit(rng.lognormal(0, 2, (100, 2)), np.zeros(100)).predict(
        np.ones((16, 2))
    )  # In parts.
    compiled()
    train([40, 77, 130, 301, 499])
    assert not compiled()
