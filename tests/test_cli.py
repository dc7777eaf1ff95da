import json
import pickle
import re
import shlex
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import accel_emu as ae
from accel_emu.cli import matmul as command
from accel_emu.cli.main import main

ROOT = Path(__file__).parents[1]
A, B = np.arange(15.0).reshape(3, 5), np.arange(35, dtype="f4").reshape(5, 7) - 9


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.savez_compressed("both.npz", a=A, b=B)
    save_file({"layer:0.weight": B.T.astype(ae.bf16, order="C"), "bias": B[0]}, "w.safetensors")

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["accel-emu", *shlex.split(arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, capsys.readouterr().out

    return run


@pytest.mark.parametrize("b", ["both.npz:b", "w.safetensors:layer:0.weight --transpose-b"])
def test_matmul(run, b):
    code, report = run(f"matmul a.npy {b} --chips 3 -o 'my product'")
    assert code == 0
    np.testing.assert_array_equal(np.load("my product"), (A @ B).astype("f4"), strict=True)
    for expected in ["3 x 5 f64, rounded to bf16", r"error +0 at most", r"time +\d", "HBM -> HBM"]:
        assert re.search(expected, report)


def test_the_reported_error_is_that_of_the_result(run, monkeypatch):
    monkeypatch.setattr(ae.workloads, "matmul", lambda ctx, a, b: (a @ b + 0.25).astype("f4"))
    assert re.search(r"error +0.25 at most", run("matmul a.npy both.npz:b")[1])


def test_built_in_operands_and_info(run):
    code, report = run("matmul --backend cpu")
    assert code == 0 and "sampled" in report
    assert float(re.search(r"(\S+) of the largest", report)[1]) < 1e-6
    assert re.search(rf"back end +{ae.Context().backend.name} \(.+\)", run("info")[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("none.npy a.npy", "cannot read none.npy .No such file"),
        ("a.npy none.safetensors:x", "cannot read none.safetensors"),
        ("cut.npy a.npy", "truncated"),
        ("empty.npy a.npy", "truncated"),
        ("cut.npz:a a.npy", "truncated"),
        ("cut.safetensors:bias a.npy", "cannot read cut.safetensors as safetensors"),
        ("pickle.npy a.npy", "pickled"),
        ("objects.npy a.npy", "pickled"),
        ("objects.npz:a a.npy", "pickled"),
        ("bf16.npy a.npy", "raw 2-byte values"),
        ("a.npy w.safetensors:layer:0.wieght", "nearest of 2: layer:0.weight"),
        ("f8.npy a.npy", "save them as float32"),
        ("header.npy a.npy", "another format"),
        ("a.npy both.npz:b -o /", "not a regular file"),
        ("a.npy both.npz", "needs a tensor's name .* a, b"),
        ("a.npy w.safetensors:bias", "not a matrix"),
        ("a.npy w.safetensors:layer:0.weight", "they match with --transpose-b"),
        ("a.txt a.npy", "is not one of FILE.npy"),
        ("a.npy", "both operands"),
        ("a.npy both.npz:b --chips 0", "at least one chip"),
        ("a.npy both.npz:b --backend tpu", "names no back end"),
        ("a.npy both.npz:b -o none/c.npy", "cannot write none/c.npy"),
        ("a.npy both.npz:b -o .", "not a regular file"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, message):
    for whole in ("a.npy", "both.npz", "w.safetensors"):
        Path("cut" + Path(whole).suffix).write_bytes(Path(whole).read_bytes()[:-20])
    Path("empty.npy").touch()
    Path("pickle.npy").write_bytes(pickle.dumps(A))
    np.save("objects.npy", A.astype(object))
    np.savez("objects.npz", a=A.astype(object))
    np.save("bf16.npy", A.astype(ae.bf16))
    np.save("f8.npy", A.astype(ae.f8e5m2))
    Path("header.npy").write_bytes(Path("a.npy").read_bytes().replace(b"}", b"(", 1))
    code, report = run(f"matmul {arguments}")
    assert re.search(message, code) and "\n" not in code and not report


def test_a_failed_write_keeps_the_old_output(run, monkeypatch):
    def fail(file, _):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    before = sorted(Path().iterdir())
    monkeypatch.setattr(command.np, "save", fail)
    assert "No space left" in run("matmul a.npy both.npz:b -o a.npy")[0]
    assert sorted(Path().iterdir()) == before and (np.load("a.npy") == A).all()


def test_a_sharded_checkpoint(run, monkeypatch):
    def download(model, name):
        if not Path(name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert "cannot get model.safetensors of some/model" in run("matmul a.npy hf://some/model:w")[0]
    index = {"weight_map": {"layer:0.weight": "w.safetensors"}}
    Path("model.safetensors.index.json").write_text(json.dumps(index))
    assert run("matmul a.npy hf://some/model:layer:0.weight --transpose-b")[0] == 0
    assert "nearest of 1: layer:0.weight" in run("matmul a.npy hf://some/model:weight")[0]


@pytest.mark.network
def test_the_readmes_command_on_real_weights(run):
    text = (ROOT / "README.md").read_text().replace("\\\n", " ")
    arguments = re.search(r"accel-emu (matmul +hf://.*)", text)[1]
    assert run(arguments)[0] == 0
    (model, first), (_, second) = re.findall(r"hf://(\S+):(\S+)", arguments)
    weights = load_file(huggingface_hub.hf_hub_download(model, "model.safetensors"))
    expected = weights[first].astype("f8") @ weights[second].astype("f8")
    np.testing.assert_allclose(np.load("product.npy"), expected, atol=1e-5 * abs(expected).max())
