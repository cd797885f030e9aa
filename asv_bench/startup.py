"""Start-up, each time in a new process."""

DATA = "import numpy as np; X = np.random.default_rng(0).normal(size=(500, 5)); y = X[:, 0] ** 3\n"
FIT = DATA + "import fasthuber; fasthuber.FastHuberRegressor().fit(X, y)\n"
TALL = FIT.replace("500", "100_000")
COLD = (
    "import os, tempfile; folder = tempfile.TemporaryDirectory()\n"
    "os.environ['NUMBA_CACHE_DIR'] = folder.name\n"
)


class Startup:
    repeat, rounds, timeout = 3, 1, 600

    def timeraw_import(self):
        return "import fasthuber"

    def timeraw_first_fit_cold_cache(self):
        return COLD + FIT

    def timeraw_first_tall_fit_cold_cache(self):
        return COLD + TALL


class WarmStartup:
    repeat, rounds, timeout = 3, 1, 600

    def setup(self):
        exec(FIT)

    def timeraw_first_fit_warm_cache(self):
        return FIT
