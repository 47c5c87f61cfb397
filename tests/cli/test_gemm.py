import json
from dataclasses import replace
from pathlib import Path

import pytest

from support.spy import Spy
from tileweld import TileweldError
from tileweld.cli import gemm
from tileweld.cli.shapes import read_shapes
from tileweld.plugin import registry


def test_a_quantized_product_by_default(cli, backend):
    out = cli("gemm 10 37 21 2 --repeats 1 --backend", backend).out
    for words in ("uint8", "--m0 4 --n0 4 --k0 4", "Reshape lhs", "Reshape rhs", "Multiply", "GOP/s", "Check: passed"):
        assert words in out


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_a_chosen_configuration(cli, dtype):
    line = "gemm 9 13 7 --m0 3 --n0 2 --k0 8 --h0 3 --no-transpose-rhs --no-reshape-lhs --repeats 1 --json --dtype"
    report = cli(line, dtype).json
    assert report["correct"] and report["strategy"] == "rhs-reshaped"
    assert report["config"].items() >= {"m0": 3, "n0": 2, "k0": 8, "h0": 3, "transpose_rhs": False}.items()
    assert report["reshape_lhs_seconds"] == 0 < report["reshape_rhs_seconds"] and report["multiply_seconds"] > 0


def test_a_wrong_product_fails(cli, monkeypatch):
    spy = Spy()
    spy.corrupt = lambda blueprint: replace(blueprint, body=())
    monkeypatch.setitem(registry.installed().backends, "spy", spy)
    outcome = cli("gemm 9 13 7 --backend spy", status=1)
    assert "Check: FAILED" in outcome.out and "elements are wrong" in outcome.err


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("4 4 4 --m0 9", 1, "from 1 to 8"),
        ("4 4 4 --k0 5", 1, "1, 2, 3, 4, 8 or 16"),
        ("4 4 4 --h0 0", 1, "at least 1"),
        ("4 4", 2, "M N K"),
        ("4 0 4", 2, "x>=1"),
        ("--shapes shapes.csv --m0 2", 2, "leave out"),
        ("--shapes absent.csv", 1, "absent.csv"),
        ("40000 40000 40000", 1, "bytes"),
    ],
)
def test_a_wrong_request_gets_the_valid_range(cli, line, status, words):
    assert words in cli(f"gemm {line}", status=status).err


def test_each_shape_gets_the_best_of_the_three_strategies(cli, monkeypatch):
    monkeypatch.setitem(gemm._EFFORT, "off", (2, 600))
    Path("shapes.csv").write_text("M,N,K,B\n10,50,16,1\n1,9,5,2\n10,50,16,1\n")
    cli("gemm --shapes shapes.csv --dtype float32 --repeats 1 --output best.json")
    document = json.loads(Path("best.json").read_text())
    assert document["version"] == 1 and [entry["M"] for entry in document["shapes"]] == [10, 1, 10]
    for entry in document["shapes"]:
        strategies = entry["strategies"]
        assert set(strategies) == {"unreshaped", "rhs-reshaped", "both-reshaped"} and entry["tried"] == 6
        assert entry["seconds"] == min(one["seconds"] for one in strategies.values())
        assert entry["correct"] and entry["config"] == strategies[entry["strategy"]]["config"]


@pytest.mark.parametrize(
    "content",
    [
        b"M,N,K,B\n1024,500,64,1\n7,8,9,2\n",
        b"1024,500,64\n7, 8, 9, 2",
        b"1024 500  64 1\r7 8 9 2\r",
        b"\xef\xbb\xbfM;N;K;B\r\n1.024;500;64,0;1\r\n;;;\r\n7;8;9;2\r\n",
        "M\tN\tK\tB\r\n1\u202f024\t500\t64\t\r\n7\t8\t9\t2\r\n".encode("utf-16"),
        b'sep=,\nShapes of 2026,,,\n\n"M","N","K","B",\n"1,024","500",64.0,1,\n# small\n7,8,9,2,\nMeasured twice\n',
        "layer,Batch size,k,n,M (rows)\ncouche é 1,1,64,500,1.024E+03\nfc 2,2,9,8,7\n".encode("cp1252"),
        b",M,N,K,B\n0,1024,500,64,1\n,M,N,K,B\n1,7,8,9,2\n",
        b"case,M,N,K,B\n#1,1024,500,64,1\n#2,7,8,9,2\n",
        b"# M,N,K,B\n1024,500,64,1\n7,8,9,2\n",
    ],
)
def test_shapes_as_spreadsheets_save_them(tmp_path, content):
    (tmp_path / "shapes.csv").write_bytes(content)
    assert read_shapes(tmp_path / "shapes.csv") == [(1024, 500, 64, 1), (7, 8, 9, 2)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no shapes"),
        (b"M,N,K,B\n", "no shapes"),
        (b"PK\x03\x04", "workbook"),
        (b"M,N,K,B\n1,2,3,1\n1,2\n", "line 3: K is missing"),
        (b"1,two,3\n1,2,3\n", "line 1: N is 'two'"),
        (b"1,2,3\n1,0,3\n", "line 2: N is '0'"),
        (b"1,2,3\n#REF!,2,3\n", "line 2: M is '#REF!'"),
        (b"1,2,-3\n", "'-3'"),
        (b"1,2,3.5\n", "'3.5'"),
        (b"1;2;3.000\n", "may mean 3 or 3000"),
        (b"1,2,1.02E+03\n", "rounded"),
        (b"M,N,K,B\n1,024,500,64,1\n", "more numbers than columns"),
        (b"1,024,500,64\n", "'024'"),
        (b"M,N,K,K\n1,2,3,4\n", "twice"),
        (b"M,N,K\n1,2,3\n4,5,6\nTotal,5,7,9\n", "line 4 is a row of totals"),
        (b"layer,M,N,K\na,1,2,3\nb,4,5,6\nTotal,5,7,9\n", "line 4 is a row of totals"),
        (b",1,2,3\n,4,5,6\nGrand total:,5,7,9\n", "line 3 is a row of totals"),
        (b",1,2,3\n,4,5,6\nSumme,5,7,9\n", "line 3 begins with 'Summe'"),
        (b"M,N,K\n1,2,3\nSumme,1,2,3\n", "line 3 begins with 'Summe'"),
        (b"N,M,depth\n1,2,3\n", "M, N and K"),
    ],
)
def test_a_doubtful_shape_is_never_guessed(tmp_path, content, words):
    (tmp_path / "shapes.csv").write_bytes(content)
    with pytest.raises(TileweldError, match=words):
        read_shapes(tmp_path / "shapes.csv")
