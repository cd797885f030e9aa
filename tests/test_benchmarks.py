"""Each benchmark runs, with its first parameters. No time is judged here."""

import inspect
import math

import pytest

from asv_bench import epochs, fits, jobs, peers, scaling, wide

SUITES = [
    suite
    for module in (epochs, fits, jobs, peers, scaling, wide)
    for name, suite in inspect.getmembers(module, inspect.isclass)
    if suite.__module__ == module.__name__ and not name.startswith("_")
]


@pytest.mark.parametrize("suite", SUITES, ids=lambda suite: suite.__name__)
def test_benchmarks_run(suite, monkeypatch):
    monkeypatch.setenv("FASTHUBER_BACKEND", "numba")  # Other tests have compiled most kernels.
    params, instance = getattr(suite, "params", ()), suite()
    first = [values[0] for values in params] if isinstance(params, tuple) else params[:1]
    getattr(instance, "setup", lambda *_: None)(*first)
    names = [name for name in dir(suite) if name.startswith(("time_", "track_", "peakmem_"))]
    results = {name: getattr(instance, name)(*first) for name in names}
    getattr(instance, "teardown", lambda *_: None)(*first)
    assert results and all(math.isfinite(results[n]) for n in names if n.startswith("track_"))
