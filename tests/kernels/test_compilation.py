"""The disk cache and the generated code, in new processes on a copy of the package."""

import compileall
import gc
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fasthuber
from fasthuber._kernels.compiled import jit

PROBE = Path(__file__).with_name("probe.py").read_text()
ROW_KERNELS = {"sgd.take_steps", "sgd.take_turns", "saga.take_steps", "sdca.take_steps"} | {
    f"passes.{name}" for name in ("multiply", "add_rows", "plain_norms")
}
DRAW_KERNELS = {f"draws.{name}" for name in ("fill_slots", "draw_alias", "draw_uniform", "shuffle")}


def copy_package(folder):
    source = Path(fasthuber.__file__).parent
    shutil.copytree(source, folder / "fasthuber", ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def run(folder, script, stdin=None, **variables):
    """What the script prints, as JSON. It imports the package from `folder`."""
    env = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    env |= {"PYTHONPATH": str(folder), "FASTHUBER_BACKEND": "numba", **variables}
    script += "\nimport os, fasthuber; assert os.path.samefile(fasthuber.__path__[0], 'fasthuber')"
    command = [sys.executable, "-c", script]
    done = subprocess.run(
        command, cwd=folder, env=env, input=stdin, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = copy_package(tmp_path_factory.mktemp("package"))
    return folder, run(folder, PROBE)


@pytest.fixture
def kernels(first_run):
    found = first_run[1]["kernels"]
    for layout in ("Dense", "Csr"):
        assert {k["name"] for k in found if layout in k["signature"]} >= ROW_KERNELS
    assert {k["name"] for k in found} >= DRAW_KERNELS
    return found


def body(kernel):
    """The kernel's own function, without the wrappers that Python calls it through."""
    pattern = rf'^define [^\n]*@"?{re.escape(kernel["symbol"])}"?\(.*?^}}'
    return re.search(pattern, kernel["ir"], re.MULTILINE | re.DOTALL).group()


def test_a_second_process_compiles_nothing(first_run):
    folder, first = first_run
    second = run(folder, PROBE)
    assert first["compiled"] > 0
    assert second["compiled"] == 0
    assert second["values"] == first["values"]


EDIT_EACH_FILE = """
import importlib, json, pathlib, sys

def compiles():
    for name in [name for name in sys.modules if name.startswith("fasthuber")]:
        del sys.modules[name]
    kernel = importlib.import_module("fasthuber._kernels.compiled.draws").draw_uniform
    kernel(3, 0, 0, sys.modules["numpy"].empty(1, "i8"))
    return bool(kernel.stats.cache_misses)

seen = {"first": compiles(), "no edit": compiles()}
for name in "loss.py", "reference.py", "compiled/rows.py", "compiled/jit.py":
    path = pathlib.Path("fasthuber/_kernels", name)
    path.write_bytes(path.read_bytes() + b"# edited\\n")
    seen[path.name] = compiles()
print(json.dumps(seen))
"""


def test_an_edit_in_any_kernel_folder_recompiles(tmp_path):
    seen = run(copy_package(tmp_path), EDIT_EACH_FILE)
    assert {"loss.py", "reference.py", "rows.py", "jit.py"} <= set(seen)
    assert [name for name, compiled in seen.items() if not compiled] == ["no edit"]


def test_an_edited_helper_reaches_its_callers_in_other_files(tmp_path):
    assert run(copy_package(tmp_path), ONE_KERNEL) == 2.5
    with (tmp_path / "fasthuber/_kernels/loss.py").open("a") as file:
        file.write("\nHuber.value = lambda self, r: r * r / 2\n")
    assert run(tmp_path, ONE_KERNEL) == 4.5


def test_no_cache_folder_is_needed(tmp_path):
    """A file stands where each folder would go, which stops root too."""
    copy_package(tmp_path)
    blocked = tmp_path / "fasthuber/_kernels/compiled/__pycache__"
    blocked.touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked / "folder"))
    assert run(tmp_path, ONE_KERNEL, **homes) == 2.5
    assert not list(tmp_path.rglob("*.nb?"))


ONE_KERNEL = "import fasthuber; print(fasthuber.objective([[1.0]], [3.0], [0.0]))"


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-99] + bytes(99)])
def test_a_damaged_cache_is_compiled_afresh(tmp_path, damage):
    run(copy_package(tmp_path), ONE_KERNEL)
    files = list(tmp_path.rglob("*.nb?"))
    for path in files:
        path.write_bytes(damage(path.read_bytes()))
    assert files and run(tmp_path, ONE_KERNEL) == 2.5


BREAK_THE_PRIVATE_API = "from numba.core import caching; del caching.Cache._index_key\n"
BREAK_ITS_CONSTRUCTOR = "from numba.core import caching; caching.FunctionCache.__init__ = None\n"


@pytest.mark.parametrize("change", [BREAK_THE_PRIVATE_API, BREAK_ITS_CONSTRUCTOR])
def test_a_change_in_numba_only_costs_the_cache(tmp_path, change):
    assert run(copy_package(tmp_path), change + ONE_KERNEL) == 2.5
    assert not list(tmp_path.rglob("*.nb?"))


RENAME_A_PIPELINE_HOOK = """
from numba.core import codegen

codegen.JITCodeLibrary = type("Renamed", (), {})
"""


def test_a_change_in_numba_only_costs_the_quick_pipelines(tmp_path):
    report = "import sys; print(int('fasthuber._kernels.compiled.pipelines' in sys.modules))"
    script = f"import fasthuber; assert fasthuber.objective([[1.0]], [3.0], [0.0]) == 2.5; {report}"
    assert run(copy_package(tmp_path / "usual"), script) == 1
    assert run(copy_package(tmp_path / "changed"), RENAME_A_PIPELINE_HOOK + script) == 0


@pytest.mark.parametrize("name", ["cpu_target", "_HelperLibrary.get_defined_functions"])
def test_a_private_name_that_is_missed_only_while_compiling(tmp_path, name):
    script = f"from fasthuber._kernels.compiled import pipelines; pipelines.{name} = None\n"
    assert run(copy_package(tmp_path), script + ONE_KERNEL) == 2.5


@pytest.mark.parametrize("enabled", [False, True])
def test_compiling_leaves_the_collector_as_it_was(enabled):
    add_one = jit.kernel(lambda x: x + 1)
    (gc.enable if enabled else gc.disable)()
    try:
        assert add_one(1) == 2 and gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_frozen_program_has_no_source_files(tmp_path):
    compileall.compile_dir(copy_package(tmp_path), quiet=2, legacy=True)
    for path in tmp_path.rglob("*.py"):
        path.unlink()
    assert run(tmp_path, ONE_KERNEL) == 2.5


def test_processes_that_compile_other_signatures_at_once(tmp_path):
    script = "import fasthuber as f, numpy as n; print(f.objective(n.ones((1, 1), '{}'), [3], [1]))"
    copy_package(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        for _ in "compile", "load":
            assert [*pool.map(lambda kind: run(tmp_path, script.format(kind)), "fd")] == [1.5, 1.5]


def test_the_package_works_from_a_zip(tmp_path):
    archive = shutil.make_archive(tmp_path / "package", "zip", copy_package(tmp_path / "source"))
    env = os.environ | {
        "PYTHONPATH": archive,
        "XDG_CACHE_HOME": str(tmp_path),
        "FASTHUBER_BACKEND": "numba",
    }
    command = [sys.executable, "-c", f"{ONE_KERNEL}; print(fasthuber.__file__)"]
    output = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert output.startswith(f"2.5\n{archive}")


EVERYTHING = """
import io, json, numpy as np, scipy.sparse as sp, fasthuber as f
rng = np.random.default_rng(0)
X = rng.normal(size=(40, 4))
y = X.sum(axis=1) + rng.standard_t(3, 40)
found = [f.FastHuberRegressor(alpha=0.1, solver=s).fit(A, y).coef_
         for s in ("newton", "saga", "sdca") for A in (X, sp.csr_array(X))]
found += [f.FastQuantileRegressor().fit(X, y).coef_, f.fit_many(X, y).coefs[0]]
found += [f.sgd(X, y, sampling=s, random_state=0).coef for s in ("importance", "tiled")]
found.append(f.load_svmlight(io.BytesIO(b"1 1:0.1 2:3e-5 3:-12345678.9 4:7"))[0].data)
print(json.dumps(np.ravel(found).tolist()))
"""


def test_kernels_run_as_plain_python():
    folder = Path(fasthuber.__file__).parents[1]
    plain = run(folder, EVERYTHING, NUMBA_DISABLE_JIT="1")
    assert plain == pytest.approx(run(folder, EVERYTHING), rel=1e-3)


def test_import_leaves_out_scikit_learn_and_the_extras(tmp_path):
    script = "import fasthuber, json, sys; print(json.dumps(list(sys.modules)))"
    loaded = set(run(copy_package(tmp_path), script))
    assert "fasthuber" in loaded
    assert not loaded & {"numba", "sklearn", "pandas", "polars", "dask", "tqdm"}


def test_kernels_neither_allocate_nor_count_references(kernels):
    for kernel in kernels:
        called = set(re.findall(r"(?:call|invoke) [^@\n]*@\"?([\w.]+)", body(kernel)))
        assert not re.search("NRT_|alloc", " ".join(called)), kernel["name"]
        if kernel["name"] in ROW_KERNELS | DRAW_KERNELS:  # nor through a helper: all are inlined
            assert all(name.startswith("llvm.") for name in called), kernel["name"]


def test_dense_rows_use_vectors_and_random_rows_are_prefetched(kernels):
    for kernel in kernels:
        if kernel["name"] in ROW_KERNELS and "Dense" in kernel["signature"]:
            vectors = r"(fmul|fmuladd)[^\n]*<(vscale x )?\d+ x double>"
            assert re.search(vectors, body(kernel)), kernel["name"]
        if kernel["name"] in {"sgd.take_steps", "sgd.take_turns", "draws.draw_alias"}:
            assert "@llvm.prefetch" in body(kernel), kernel["name"]


COMPILE_FOR_ARM = """
import json, sys
import llvmlite.binding as llvm

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
triple, assembly = "aarch64-unknown-linux-gnu", []
try:
    machine = llvm.Target.from_triple(triple).create_target_machine(opt=1)
except RuntimeError:
    assembly = None
else:
    for text in json.load(sys.stdin):
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()
        assembly.append(machine.emit_assembly(module))
print(json.dumps(assembly))
"""


def test_kernels_compile_for_arm(first_run, kernels):
    assert not any("@llvm.x86" in kernel["ir"] for kernel in kernels)
    assembly = run(first_run[0], COMPILE_FOR_ARM, json.dumps([k["ir"] for k in kernels]))
    if assembly is None:
        pytest.skip("this llvmlite has no AArch64 target")
    for kernel, text in zip(kernels, assembly, strict=True):
        assert kernel["symbol"] in text
        assert "prfm" in text or "@llvm.prefetch" not in body(kernel)
