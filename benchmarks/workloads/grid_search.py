"""scikit-learn's GridSearchCV on joblib's back ends.

Every back end has two warm workers of one thread each, and keeps its own batching. The `pool`
column is loky, joblib's default process pool. Dask's is given the data to scatter beforehand. The
clock covers `fit`, with no refit. One search warms the workers up, and every timed one must give
the scores of a search that ran in the caller alone.

grid-search  Support vector machines on the digits: 30 fits of some tens of milliseconds.
short-fits   Decision trees on the irises: 400 fits of a millisecond or two.
"""

import importlib.util
from contextlib import contextmanager

from benchmarks import trial
from benchmarks.spec import Metric, Ratio, Workload
from benchmarks.systems.base import WORKERS


@contextmanager
def backend(adapter, data):
    import joblib

    if adapter.__name__ == "ProcessPool":
        with joblib.parallel_config("loky", n_jobs=WORKERS, inner_max_num_threads=1):
            yield
    elif adapter.__name__ == "Dask":
        with adapter.start(), joblib.parallel_config("dask", scatter=list(data)):
            yield
    else:
        import ebbtide.joblib

        with adapter.start() as system, ebbtide.joblib.backend(system.client):
            yield


def searches(adapter, quick, estimator, grid, data):
    from sklearn.model_selection import GridSearchCV

    def scores(n_jobs):
        search = GridSearchCV(estimator, grid, n_jobs=n_jobs, refit=False, error_score="raise")
        return search.fit(*data).cv_results_["mean_test_score"].tolist()

    expected = scores(1)
    with backend(adapter, data):
        yield from trial.timings(lambda: scores(None), expected, quick)


def grid_search(adapter, quick):
    from sklearn.datasets import load_digits
    from sklearn.svm import SVC

    grid = {"C": [1, 10], "gamma": [0.0001, 0.0003, 0.001]}
    yield from searches(adapter, quick, SVC(), grid, load_digits(return_X_y=True))


def short_fits(adapter, quick):
    from sklearn.datasets import load_iris
    from sklearn.tree import DecisionTreeClassifier

    grid = {"max_depth": range(1, 9), "min_samples_leaf": range(1, 11)}
    tree = DecisionTreeClassifier(random_state=0)
    for seconds in searches(adapter, quick, tree, grid, load_iris(return_X_y=True)):
        yield seconds, seconds


def lacks_sklearn():
    return None if importlib.util.find_spec("sklearn") else "scikit-learn is not installed"


WORKLOADS = (
    Workload(
        grid_search,
        ("ebbtide", "pool"),
        Metric("Grid search", "s", "pool", must=Ratio("<=", 1)),
        rounds=2,
        reason_to_skip=lacks_sklearn,
    ),
    Workload(
        short_fits,
        ("ebbtide", "pool", "dask"),
        Metric("Short fits, beside loky", "s", "pool", must=Ratio("<=", 1)),
        Metric("Short fits, beside Dask", "s", "dask", must=Ratio("<=", 0.5)),
        rounds=2,
        reason_to_skip=lacks_sklearn,
    ),
)

if __name__ == "__main__":
    trial.main(WORKLOADS)
