"""The code of the README, the manual and the examples runs."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fasthuber

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
NOT_CALLED = ("Fits", "Path", "Result", "Summary", "WaldTest", "DivergenceError", "LeverageWarning")
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_pages(page, tmp_path, monkeypatch):
    """A page's blocks build on each other."""
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCK.findall(page.read_text("utf-8"))), page.name, "exec"), {})


def run(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_hashed_flights():
    output = run("hashed_flights.py", "20000")
    _, huber, ridge = map(float, re.findall(r"median error ([\d.]+)", output))
    assert "converged: True" in output and huber < ridge


def test_flight_delays():
    output = run("flight_delays.py")
    least_squares, huber, effects = map(float, re.findall(r"median error ([\d.]+)", output))
    assert output.count("converged: True") == 3 and effects < huber < least_squares
    assert "carrier[UA]" in output and "Absorbed: 'tailnum', 'date'" in output


def test_prediction_interval(tmp_path):
    output = run("prediction_interval.py", tmp_path / "plot.png")
    assert float(re.search(r"covers ([\d.]+)%", output)[1]) == pytest.approx(90, abs=0.5)
    clean, huber, mm = map(float, re.findall(r"(\S+) minutes for", output))
    assert mm == pytest.approx(clean, rel=0.05) and abs(huber / clean) < 0.1
    assert "LeverageWarning: 40 of" in output and "40 rows are far off in both ways; 40" in output
    assert (tmp_path / "plot.png").exists()


def test_big_data():
    errors = re.findall(r"worst coefficient ([\d.]+)", output := run("big_data.py"))
    assert len(errors) == 6 and max(map(float, errors)) < 0.1
    model, constant = re.search(r"new rows ([\d.]+), and of a constant ([\d.]+)", output).groups()
    assert "converged: True" in output and float(model) < float(constant)


@pytest.mark.slow
def test_big_data_under_a_memory_cap():
    assert "converged: True" in run("big_data.py", "--gigabytes", "2")


def test_methods(tmp_path):
    run("methods.py", tmp_path)
    text = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("index.md", "methods.md"))
    assert {path.name for path in tmp_path.iterdir()} == set(re.findall(r"figures/(\S+png)", text))


@pytest.mark.parametrize("name", fasthuber.__all__)
def test_the_api_page_has_each_name_and_its_arguments(name):
    page = " ".join((ROOT / "docs/api.md").read_text("utf-8").split())
    assert f"::: fasthuber.{name} " in page + " "
    if name not in NOT_CALLED:
        signature = inspect.signature(getattr(fasthuber, name))
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        text = str(inspect.Signature(bare)).replace("<class 'numpy.float64'>", "np.float64")
        assert name + text.replace("'", '"') in page


def test_house_prices():
    output = run("house_prices.py")
    assert "2930 houses, 0 dropped" in output and "Overall.Qual" in output


def test_sparse_text_model():
    constant, model = map(
        float, re.findall(r"median error.*: ([\d.]+)", run("sparse_text_model.py"))
    )
    assert model < 0.5 * constant
