"""ONNX files as users have them, against onnxruntime."""

import csv
import io
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lipsense
from commands import refused
from lipsense import cli
from lipsense.network import propagate

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")
helper = onnx.helper


def draw(*shape):
    return torch.randn(shape).numpy() / np.float32(np.prod(shape[1:]) ** 0.5)


def step(kind, *operands, **attributes):
    """A node that reads the previous result, and then constants or the values of these names."""
    return kind, operands, attributes


def write(path, shape, steps, opset=18, dtype=onnx.TensorProto.FLOAT):
    """The input is v0, and the i-th step gives vi."""
    nodes, weights = [], []
    for index, (kind, operands, attributes) in enumerate(steps):
        names = [f"v{index}"]
        for operand in operands:
            names.append(operand if isinstance(operand, str) else f"w{len(weights)}")
            if not isinstance(operand, str):
                weights.append(onnx.numpy_helper.from_array(np.asarray(operand), names[-1]))
        attributes = {"name": f"n{index}"} | attributes
        nodes.append(helper.make_node(kind, names, [f"v{index + 1}"], **attributes))
    ends = ("v0", shape), (f"v{len(steps)}", None)
    ends = ([helper.make_tensor_value_info(name, dtype, s)] for name, s in ends)
    graph = helper.make_graph(nodes, "graph", *ends, weights)
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def runner(path):
    session = runtime.InferenceSession(path)
    (given,) = session.get_inputs()

    def run(x):
        samples = x.detach().reshape(len(x), 1, *given.shape[1:]).numpy()
        scores = [session.run(None, {given.name: sample})[0] for sample in samples]
        return torch.tensor(np.concatenate(scores)).double()

    return run


def check(path, shape):
    """The same scores, and no other answer from onnxruntime where an attack leads."""
    model, run, x = lipsense.load(path), runner(path), torch.randn(6, *shape)
    assert model.precision.dtype == "float32"
    torch.testing.assert_close(model(x), run(x), rtol=1e-4, atol=1e-5)
    found = lipsense.certify(model, x, certifier="interval")
    assert found.radius.median() > 0
    far = lipsense.pgd(model, x, found.prediction, "linf", 3 * found.radius.max().item(), steps=5)
    reach = (found.radius * 0.999).view(-1, *[1] * len(shape))
    moved = (x + (far[0] - x).sign() * reach).float()
    inside = ((moved.double() - x).flatten(1).abs().amax(1) <= found.radius) & (found.radius > 0)
    assert inside.any()
    assert torch.equal(run(moved).argmax(1)[inside], found.prediction[inside])
    return model


def dense(inputs, outputs):
    return step("Gemm", draw(outputs, inputs), draw(outputs), alpha=1.0, beta=1.0, transB=1)


def batch_norm(channels, shift=1.0):
    parts = draw(channels), draw(channels) * np.float32(shift), draw(channels)
    return step("BatchNormalization", *parts, np.abs(draw(channels)) + np.float32(0.5))


RELU, FLATTEN = step("Relu"), step("Flatten", axis=1)
GRAPHS = {
    "mnistfc": lambda: ([1, 784, 1], [FLATTEN, dense(784, 16), RELU, dense(16, 10)], 9),
    "acasxu": lambda: (
        [1, 1, 1, 5],
        [
            *(step("Sub", draw(1, 1, 1, 5)), FLATTEN, step("MatMul", draw(5, 9))),
            *(step("Add", draw(9)), RELU, step("MatMul", draw(9, 3)), step("Add", draw(3))),
        ],
        8,
    ),
    "oval21": lambda: (
        [1, 3, 8, 8],
        [
            step("Conv", draw(4, 3, 4, 4), draw(4), pads=[1] * 4, strides=[2, 2], group=1),
            *(RELU, FLATTEN, dense(64, 10)),
        ],
        9,
    ),
    "keras": lambda: (
        ["n", 10, 9, 3],
        [
            step("Transpose", perm=[0, 3, 1, 2]),
            step("Conv", draw(4, 3, 3, 2), auto_pad="SAME_UPPER", strides=[2, 2]),
            step("MaxPool", kernel_shape=[2, 2], strides=[2, 2], pads=[0, 0, 1, 1]),
            step("Conv", draw(4, 2, 2, 2), auto_pad="SAME_LOWER", group=2),
            step("AveragePool", kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_UPPER"),
            *(step("Transpose", perm=[0, 2, 3, 1]), step("Reshape", [-1, 16])),
            *(step("MatMul", draw(16, 3)), step("Softmax")),
        ],
        13,
    ),
    "zeros before a maximum": lambda: (
        ["n", 2, 4, 4],
        [
            step("Pad", [0, 0, 1, 1, 0, 0, 1, 1]),
            *(step("MaxPool", kernel_shape=[2, 2], strides=[2, 2]), FLATTEN, dense(18, 3)),
        ],
    ),
    "zeros before a mean": lambda: (
        ["n", 2, 4, 4],
        [
            step("Pad", [0, 0, 1, 1, 0, 0, 1, 1]),
            *(step("AveragePool", kernel_shape=[3, 3], pads=[1] * 4), FLATTEN, dense(72, 3)),
        ],
    ),
    "the rest": lambda: (
        ["n", 2, 9],
        [
            step("Conv", draw(3, 2, 3), pads=[2, 0], dilations=[2]),
            *(step("Clip", np.float32(-1), np.float32(0.7)), step("Unsqueeze", [-1])),
            *(step("Pad", [0, 0, 2, 0, 0, 0, 1, 0], mode="reflect"), step("Squeeze", [3])),
            *(step("Slice", [1], [99], [2], [2]), step("ReduceMean", [-1], keepdims=0)),
            step("Gemm", draw(3, 4), draw(1, 4), alpha=0.3, beta=-2.0),
            *(step("Cast", to=1), step("Dropout"), step("Identity"), step("Sigmoid")),
        ],
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_agrees_with_onnxruntime(name, tmp_path):
    shape, *rest = GRAPHS[name]()
    check(write(tmp_path / "net.onnx", shape, *rest), shape[1:])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU6())
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.LeakyReLU(0.2))
        self.more = nn.Sequential(nn.SiLU(), nn.PReLU(8), nn.GELU(), nn.ELU(), nn.Softplus())
        self.head = nn.Linear(8 * 9 + 8, 3)

    def forward(self, x):
        x = self.stem((x - torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)) / 0.25)
        x = self.more(torch.cat([x + self.block(x), x.tanh()], 1))
        x = F.interpolate(F.pad(x, (1, 0, 0, 1), value=0.5), scale_factor=2)
        pooled = F.max_pool2d(x, 4, ceil_mode=True), F.adaptive_avg_pool2d(x, 1)
        x = torch.cat([part.view(part.size(0), -1) for part in pooled], 1)
        return self.head(x).log_softmax(1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dynamo", [False, True])
def test_torchs_exports_load(dynamo, dynamic, tmp_path):
    options = {"dynamic_axes": {"x": {0: "n"}}}
    if dynamo:
        pytest.importorskip("onnxscript")
        options = {"dynamic_shapes": ({0: "n"},)}
    x, path = torch.rand(1 + dynamic, 3, 8, 8), tmp_path / "net.onnx"
    options = options if dynamic else {}
    torch.onnx.export(Net().eval(), (x,), path, input_names=["x"], dynamo=dynamo, **options)
    assert check(path, x.shape[1:]).precision.ending == "log_softmax"


@pytest.mark.parametrize("merged", ["shift", "shortcut", "bias"])
def test_the_allowance_covers_merged_layers(merged, tmp_path):
    """Many small terms are lost if their sum starts from a large one."""
    weight = np.full((64, 64, 5, 5), 2e-5, np.float32)
    conv, large = step("Conv", weight, pads=[2] * 4), np.full(64, 1000, np.float32)
    ones = np.ones(64, np.float32)
    steps = {
        "shift": [conv, step("BatchNormalization", ones, large, ones * 0, ones), FLATTEN],
        "shortcut": [
            step("Conv", np.eye(64, dtype=np.float32)[..., None, None], large),
            *(RELU, step("Conv", weight / 1000, pads=[2] * 4), step("Add", "v2"), FLATTEN),
        ],
        "bias": [FLATTEN, step("MatMul", weight.reshape(-1, 64)), step("Add", large)],
    }[merged]
    model = lipsense.load(path := write(tmp_path / "net.onnx", [1, 64, 5, 5], steps))
    x = torch.rand(3, 64, 5, 5)
    lower, upper = propagate(model.network, x, x, model.precision)
    assert ((lower <= (scores := runner(path)(x))) & (scores <= upper)).all()


def test_logits_that_the_runtimes_sigmoid_ties_are_not_certified(tmp_path):
    model = lipsense.load(path := write(tmp_path / "net.onnx", ["n", 2], [step("Sigmoid")]))
    x = torch.tensor([[-30.0, -20.0], [20.0, 30.0], [-3.0, -1.0]])
    assert runner(path)(x).argmax(1).tolist() == [0, 0, 1]
    assert lipsense.certify(model, x, eps=0.9).certified.tolist() == [False, False, True]


def test_an_imported_model_keeps_its_arithmetic_when_saved(tmp_path):
    model = lipsense.load(write(tmp_path / "net.onnx", *GRAPHS["keras"]()))
    lipsense.save(model, tmp_path / "model")
    assert lipsense.load(tmp_path / "model").precision == model.precision


def predicted(capsys, *arguments):
    cli.main(["predict", *map(str, arguments), "--csv"])
    return [int(row["class"]) for row in csv.DictReader(io.StringIO(capsys.readouterr().out))]


@pytest.mark.parametrize("shape", [(784,), (28, 28), (1, 28, 28)])
def test_a_model_of_vectors_takes_grey_images(shape, tmp_path, capsys):
    path, x = write(tmp_path / "net.onnx", *GRAPHS["mnistfc"]()), torch.randn(9, *shape) * 9
    np.save(tmp_path / "x.npy", x.numpy())
    expected = runner(path)(x).argmax(1).tolist()
    assert lipsense.load(path).predict(x).tolist() == expected
    assert predicted(capsys, path, tmp_path / "x.npy") == expected


def test_colour_goes_where_the_model_has_it_unless_that_is_unknown(tmp_path, capsys):
    path = write(tmp_path / "net.onnx", ["n", 6, 5, 3], [FLATTEN, dense(90, 7)])
    pixels = torch.randint(256, (20, 6, 5, 3), dtype=torch.uint8)
    np.save(data := tmp_path / "x.npy", pixels.numpy())
    assert predicted(capsys, path, data) == runner(path)(pixels / 255).argmax(1).tolist()
    write(path, ["n", 90], [dense(90, 7)])
    assert "shape [90]" in refused(capsys, predicted, capsys, path, data)


def test_a_table_is_certified_in_raw_units(tmp_path):
    path, x = write(tmp_path / "net.onnx", *GRAPHS["acasxu"]()), torch.randn(60, 5) * 30
    y = runner(path)(x).argmax(1).tolist()
    rows = [
        ",".join(map(str, [*row, "xyz"[::-1][c]])) for row, c in zip(x.tolist(), y, strict=True)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,c,d,e,label", *rows]))
    options = ["--classes", "z", "y", "x", "--eps", "0.01", "--out", str(tmp_path / "run")]
    cli.main(["certify", str(path), str(tmp_path / "t.csv"), *options])
    with (tmp_path / "run" / "table.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert (row["certifier"], float(row["clean"])) == ("interval+crown", 1)
    assert float(row["certified"]) > 0.5
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    assert results["run"]["inputs"]["units"] is None


IMAGE = ["n", 2, 4, 4]


@pytest.mark.parametrize(
    ("shape", "steps", "cause"),
    [
        (IMAGE, [step("Sin", name="__import__('os')")], r"node \"__import__\('os'\)\" \(Sin\)"),
        (IMAGE, [step("Relu", domain="mine")], "'n0' .* not supported"),
        (IMAGE, [step("Relu", slope=2.0)], "'n0' .*slope"),
        (IMAGE, [step("Resize", "", np.float32([1, 1, 2, 2]), mode="linear")], "mode='linear'"),
        (IMAGE, [step("Resize", "", np.float32([2, 2]), axes=[2, 3])], "'axes' is not supported"),
        (["n", 4], [step("Gemm", np.eye(4, dtype="f"), transA=1)], "transA=1"),
        (["n", 4], [step("Softmax", axis=0)], "class scores"),
        (["n", 4], [step("Softmax"), step("Neg")], "n0.*Softmax"),
        (["n", 4], [step("Mul", "v0")], "both operands"),
        (["n", 4], [step("Cast", to=10)], "to=10"),
        (["n", 4], [step("Dropout", np.float32(0.5), True)], "dropout is on"),
        (["n", 4], [step("Reshape", [1, -1])], "mix the samples"),
        ([2, 4], [step("Add", np.eye(2, 4, dtype="f"))], "broadcasts"),
        ([1, 1], [step("Transpose"), step("Neg")], "mix the samples"),
        (["n", 4], [step("Shape"), step("Cast", to=1), step("Mul", "v0")], "batch size"),
        (["n", 4], [step("Add", "v2"), RELU], "no earlier result"),
        (["n", 4], [step("MatMul", np.full((4, 2), np.nan, "f"))], "NaN"),
        (IMAGE, [RELU], "not class scores"),
        (["n", "width"], [RELU], "fixed sizes"),
        (["n", 10**6, 10**6], [RELU], "values"),
        (IMAGE, [step("Pad", [0, 0, 0, 0, 0, 0, 10**6, 10**6])], "values"),
        (["n", 1, 4000, 4000], [step("MaxPool", kernel_shape=[999, 999])], "too large"),
        ([1, 10**6], [step("Shape"), step("Mul", [10**6]), step("ConstantOfShape")], "memory"),
        (["n", 4], [step("Concat", f"v{n}", axis=1) for n in range(40)], "values"),
    ],
)
def test_a_refusal_names_its_cause(shape, steps, cause, tmp_path):
    with pytest.raises(lipsense.InputError, match=cause):
        lipsense.load(write(tmp_path / "net.onnx", shape, steps))


def test_damaged_files_get_a_message(tmp_path):
    content = (path := write(tmp_path / "net.onnx", *GRAPHS["oval21"]())).read_bytes()
    vast = onnx.load(path)
    vast.graph.initializer[0].dims[0] = 10**12
    for damaged in b"", b"PK\x03\x04", content[: len(content) // 2], vast.SerializeToString():
        path.write_bytes(damaged)
        with pytest.raises(lipsense.InputError, match="cannot load"):
            lipsense.load(path)


def test_external_weights_must_be_beside_the_model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = write(folder / "net.onnx", *GRAPHS["oval21"]())
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    check(path, (3, 8, 8))
    (outside := tmp_path / "w").write_bytes((folder / "w").read_bytes())
    (folder / "link").symlink_to(outside)
    (folder / "short").write_bytes(b"1234")
    file = onnx.load(path, load_external_data=False)
    for location in "../w", str(outside), "link", "missing", "short":
        file.graph.initializer[0].external_data[0].value = location
        path.write_bytes(file.SerializeToString())
        with pytest.raises(lipsense.InputError, match=r"its own folder|does not hold"):
            lipsense.load(path)


def test_a_float64_graph_has_float32_attributes(tmp_path):
    double, x = onnx.TensorProto.DOUBLE, torch.ones(1, 2, dtype=torch.float64)
    norm = step("BatchNormalization", np.ones(2), *np.zeros((3, 2)))
    path = write(tmp_path / "norm.onnx", [1, 2], [norm], dtype=double)
    torch.testing.assert_close(lipsense.load(path)(x), runner(path)(x), rtol=1e-14, atol=0)
    path = write(tmp_path / "gelu.onnx", [1, 2], [step("Gelu", approximate="tanh")], 20, double)
    with pytest.raises(lipsense.InputError, match="tanh form"):
        lipsense.load(path)
