"""The reader, against a parser in plain Python."""

import bz2
import gzip
import io
import lzma
import random
import re
import tracemalloc
from decimal import Decimal

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from fasthuber import iter_svmlight, load_svmlight

CLEAN = b"1.5 1:2 3:-0.25\n-2\n3e2 2:1e-3 4:7\n"
ROWS = [(1.5, {1: 2, 3: -0.25}), (-2, {}), (300, {2: 1e-3, 4: 7})]


def number(word):
    if b"_" in word or word != word.strip():
        raise ValueError
    return float(word)


def parse_line(words):
    target, pairs = number(words[0]), {}
    skip = len(words) > 1 and re.fullmatch(rb"qid:[+-]?(\d+)", words[1])
    for word in words[2 if skip and int(skip[1]) < 2**63 else 1 :]:
        index, _, value = word.partition(b":")
        if not re.fullmatch(rb"\+?\d+", index) or int(index) > 2**31 - 2 or int(index) in pairs:
            raise ValueError
        pairs[int(index)] = number(value)
    return target, {index: value for index, value in sorted(pairs.items()) if value != 0}


def plain(text):
    """The rows, or the number of the first bad line."""
    rows = []
    for k, line in enumerate(re.split(rb"\r\n|\r|\n", text), 1):
        words = re.findall(rb"[^ \t]+", line.removeprefix(b"\xef\xbb\xbf").partition(b"#")[0])
        try:
            rows += [parse_line(words)] if words else []
        except ValueError:
            return k
    return rows


class Trickle(io.BytesIO):
    """Gives a few bytes at a time, as a pipe may, so that blocks end anywhere."""

    def __init__(self, text, size):
        super().__init__(text)
        self.size = size

    def read(self, _):
        return super().read(self.size)


def ours(text, size=1 << 20, **options):
    try:
        X, y = load_svmlight(Trickle(text, size), zero_based=True, **options)
    except ValueError as error:
        return [] if "is empty" in str(error) else int(re.match(r"line (\d+): ", str(error))[1])
    cuts = X.indptr[1:-1]
    pairs = zip(np.split(X.indices, cuts), np.split(X.data, cuts), strict=True)
    return [
        (t, dict(zip(j.tolist(), x.tolist(), strict=True)))
        for t, (j, x) in zip(y.tolist(), pairs, strict=True)
    ]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        b"\xef\xbb\xbf" + CLEAN[:-1],
        CLEAN.replace(b" ", b" \t ").replace(b"\n", b" \n\n  "),
        "# größe: 1:2\n".encode() + CLEAN.replace(b"\n", b"#a 9:9\n"),
        b"+1.5 qid:3 3:-.25 +1:+2. 2:0\n-2 qid:-1 1:-0.0\n3E+2 qid:7 04:7 2:0.1e-2",
    ],
)
@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_files_as_people_write_them(text, size):
    assert ours(text, size) == ROWS


def random_number(rng):
    digits = "".join(rng.choices("0123456789", k=rng.choice([1, 3, 8, 9, 16, 17, 19, 20, 30])))
    cut = rng.randrange(len(digits) + 1)
    word = rng.choice(["", "-", "+"]) + digits[:cut] + rng.choice([".", ".", ""]) + digits[cut:]
    return word + rng.choice(["", "", f"e{rng.randint(-345, 320)}", f"E{rng.randint(-9, 9):+03}"])


@pytest.mark.bounds
def test_values_equal_pythons_to_the_bit():
    rng = random.Random(0)
    words = [random_number(rng) for _ in range(40_000)]
    for value in np.exp(np.random.default_rng(0).uniform(-740, 709, 3000)):
        half_way = (Decimal(value) + Decimal(np.nextafter(value, np.inf))) / 2
        words += [repr(float(value)), *(f"{half_way:.{k}e}" for k in (16, 18, 19, 25))]
    words += [str(2**53 + k) for k in range(9)] + ["4.9e-324", "1.7976931348623159e308", "-inf"]
    y = load_svmlight(io.BytesIO("\n".join(words).encode()))[1]
    assert_array_equal(y.view(np.int64), np.array([*map(float, words)]).view(np.int64))


@pytest.mark.bounds
@pytest.mark.parametrize("seed", range(4))
def test_fuzz(seed):
    rng, refused = random.Random(seed), 0
    noise = [
        *(bytes([b]) for b in b" \t\r\n#:+-.e09,_\0\xff\x0b"),
        b"qid:",
        b"9" * 12,
        b"nan",
        b"\xef\xbb\xbf",
    ]
    for _ in range(700):
        lines = [
            random_number(rng)
            + "".join(f" {j}:{random_number(rng)}" for j in rng.sample(range(30), k))
            for k in rng.choices(range(4), k=rng.randint(1, 4))
        ]
        text = bytearray("\n".join(lines).encode())
        for _ in range(rng.randrange(4)):
            place = rng.randrange(len(text) + 1)
            text[place : place + rng.choice([0, 1, 1, 9])] = rng.choice([*noise, b""])
        expected = plain(bytes(text))
        assert repr(ours(text, rng.choice([3, 50, 1000]), n_jobs=rng.choice([1, 2]))) == repr(
            expected
        ), text
        refused += isinstance(expected, int)
    assert 150 < refused < 550


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"1 2:3 2:4", "'2:4' repeats an index"),
        (b"1:2 3:4", "'1:2' is no target"),
        (b"1,2 3:4", "'1,2' is no target"),
        (b"1 2 3:4", "'2' is not of the form index:value"),
        (b"1 2:0,5", "'2:0,5' has a value that is no number"),
        (b"1 -2:1", "'-2:1' is not of the form"),
        (b"1 99999999999:1", "limit of 2147483646"),
        (b"1 2:\x1b" + b"x" * 99, r"'2:\\x1bx{37}'\.\.\. "),
        ("1 2:3".encode("utf-16"), "UTF-16"),
    ],
)
def test_errors_name_the_line_and_the_word(line, message):
    with pytest.raises(ValueError, match=f"^line 60001: .*{message}"):
        load_svmlight(io.BytesIO(CLEAN * 20_000 + line + b"\n1 x\n"), n_jobs=2)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("files") / "large.svm", np.random.default_rng(0)
    X = sp.random_array((20_000, 3000), density=0.003, format="csr", random_state=rng)
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)  # for the writer
    dump_svmlight_file(
        X, rng.normal(size=20_000), str(path), zero_based=False, query_id=np.arange(20_000) // 7
    )
    return path


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_equals_scikit_learn_whole_and_in_chunks(large, n_jobs, dtype):
    options = {"dtype": dtype, "query_id": True}
    expected = load_svmlight_file(large, **options)
    whole = load_svmlight(large, n_jobs=n_jobs, **options)
    chunks = list(
        iter_svmlight(
            large, n_features=3000, zero_based=False, chunk_rows=7000, n_jobs=n_jobs, **options
        )
    )
    assert [len(chunk[1]) for chunk in chunks] == [7000, 7000, 6000]
    parts = list(zip(*chunks, strict=True))
    for X, y, qid in whole, (sp.vstack(parts[0]), *map(np.concatenate, parts[1:])):
        X.check_format()
        assert X.dtype == dtype and (expected[0] != X).nnz == 0
        assert_array_equal([y, qid], expected[1:])


@pytest.mark.parametrize(("suffix", "library"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_files(tmp_path, suffix, library):
    path, packed = tmp_path / f"rows{suffix}", library.compress(CLEAN * 1000)
    path.write_bytes(packed)
    assert load_svmlight(str(path))[0].shape == (3000, 4)
    for damaged in packed[:-9], CLEAN:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated or damaged"):
            load_svmlight(path)


def test_the_base_and_the_width():
    assert load_svmlight(io.BytesIO(CLEAN + b"1 0:0"))[0].shape == (4, 5)
    assert load_svmlight(io.BytesIO(CLEAN), n_features=9, zero_based=False)[0][0, 0] == 2
    assert load_svmlight(io.BytesIO(CLEAN), n_features=4)[0][0, 0] == 2
    for text, options, message in [
        (CLEAN, {"n_features": 3}, "line 3: '4:7'.*n_features=3"),
        (CLEAN + b"1 0:1", {"n_features": 4}, "line 3: '4:7'.*start at 0"),
        (b"1 0:1", {"zero_based": False}, "line 1: '0:1'"),
        (CLEAN, {"query_id": True}, "line 1: .*no qid"),
        (CLEAN, {"n_features": 9}, "neither the index 0 nor 9.*zero_based"),
        (b"", {}, "is empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_svmlight(io.BytesIO(text), **options)
    with pytest.raises(TypeError, match="'rb'"):
        load_svmlight(io.StringIO("1 1:1"))


def test_long_lines():
    class Endless:
        def read(self, size):
            return b"1:1 " * (size // 4)

    line = "7 " + " ".join(f"{j}:{j}" for j in range(1, 200_001))
    assert_array_equal(load_svmlight(io.BytesIO(line.encode()))[0].data, range(1, 200_001))
    with pytest.raises(ValueError, match=r"line 1: .*longer than the limit"):
        load_svmlight(Endless())


def test_memory_and_progress(large, tmp_path, capsys):
    path = tmp_path / "larger.svm"
    path.write_bytes(large.read_bytes() * 20)
    load_svmlight(large, verbose=True)
    assert "100%" in capsys.readouterr().err
    tracemalloc.start()
    for _ in iter_svmlight(path, n_features=3000, zero_based=False, chunk_rows=5000, n_jobs=1):
        pass
    iterating = tracemalloc.get_traced_memory()[1]
    X = load_svmlight(path, n_jobs=1)[0]
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert iterating < 8e6 and loading < 1.5 * (X.data.nbytes + X.indices.nbytes) + 8e6
