"""`lipsense export` writes the format that the file's name promises."""

import pytest
import torch
from torch import nn

import lipsense
from commands import refused
from lipsense import cli


@pytest.fixture
def model(tmp_path):
    model = lipsense.Classifier(nn.Sequential(nn.Linear(5, 3)), input_shape=(5,))
    lipsense.save(model, tmp_path / "model")
    return model


def test_an_onnx_name_gets_an_onnx_file(model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    cli.main(["export", str(tmp_path / "model"), str(tmp_path / "m.onnx")])
    x = torch.rand(7, 5)
    (scores,) = runtime.InferenceSession(tmp_path / "m.onnx").run(None, {"input": x.numpy()})
    torch.testing.assert_close(torch.tensor(scores), model(x), rtol=0, atol=1e-14)


@pytest.mark.parametrize("name", ["m.tflite", "m.pt", "m"])
def test_a_name_of_no_known_format_is_refused(model, tmp_path, capsys, name):
    message = refused(capsys, cli.main, ["export", str(tmp_path / "model"), str(tmp_path / name)])
    assert ".onnx or .pt2" in message
    assert not (tmp_path / name).exists()


def test_an_exported_table_model_takes_values_that_float32_would_merge(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    layer = nn.Linear(1, 1)
    layer.weight.data, layer.bias.data = torch.ones(1, 1), torch.tensor([-(2.0**31)])
    settings = {"dataset": "times", "layout": {"features": ["time"]}}
    model = lipsense.Classifier(nn.Sequential(layer), input_shape=(1,), settings=settings)
    lipsense.save(model, tmp_path / "model")
    cli.main(["export", str(tmp_path / "model"), str(tmp_path / "m.onnx")])
    x = 2.0**31 + torch.tensor([[-9.0], [9.0]], dtype=torch.float64)
    (scores,) = runtime.InferenceSession(tmp_path / "m.onnx").run(None, {"input": x.numpy()})
    assert scores.argmax(1).tolist() == [0, 1]
