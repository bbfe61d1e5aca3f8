"""What a certificate assumes of images, columns, classes and units is checked."""

import csv
import itertools
import json
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import lipsense
from commands import refused
from lipsense import cli
from lipsense.data import load_dataset

QUICK = "--certifier", "interval"


def main(*options):
    cli.main(list(map(str, options)))


def row_in(folder):
    return json.loads(Path(folder, "results.json").read_text())["rows"][0]


def linear(weight, bias=None):
    layer = nn.Linear(len(weight[0]), len(weight))
    layer.weight.data = torch.tensor(weight, dtype=torch.float32)
    layer.bias.data = torch.tensor(bias or [0] * len(weight), dtype=torch.float32)
    return layer


def table(name, headings, rows):
    Path(name).write_text("\n".join([headings, *(",".join(map(str, row)) for row in rows)]))
    return name


def picture(name, mode, colour, side=4, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, (side, side), colour).save(name, **options)
    return name


def brightness(threshold, shape=(3, 4, 4), trained=True):
    """A file of a classifier whose class is "light" above this mean."""
    size = int(np.prod(shape))
    network = nn.Sequential(nn.Flatten(), linear([[1 / size] * size], [-threshold]))
    settings = {"dataset": "made up", "layout": {"pixels": True}} if trained else {}
    about = {"input_shape": shape, "domain": (0, 1), "classes": ["dark", "light"]}
    lipsense.save(lipsense.Classifier(network, **about, settings=settings), "m.safetensors")
    return "m.safetensors"


@pytest.fixture(autouse=True)
def own(tmp_path, monkeypatch):
    """Makes a module importable, and gives the name that the commands take."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "mine", module := types.ModuleType("mine"))

    def name(network):
        module.net = network
        return "mine:net"

    return name


@pytest.fixture
def predicted(capsys):
    def predict(*options):
        capsys.readouterr()
        main("predict", *options, "--csv")
        return list(csv.DictReader(capsys.readouterr().out.splitlines()))

    return predict


def peak(channels=1):
    """Class 1 if some pixel is bright, at any size."""
    head = linear([[0] * channels, [1 / channels] * channels], [0.75, 0])
    return nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def test_a_users_module_sees_each_image_at_its_own_size(own, predicted):
    Path("all").mkdir()
    for side in 128, 16, 200:
        stripes = np.tile(np.array([0, 255], np.uint8), (side, side // 2))
        Image.fromarray(stripes).save(f"all/{side}.png")
    for files in ["all/128.png"], ["all"], ["all/16.png", "all/200.png"]:
        assert {line["class"] for line in predicted(own(peak()), *files, *QUICK)} == {"1"}


def test_certify_resizes_for_a_users_module_only_when_asked(own, capsys, predicted):
    picture("set/a/0.png", "L", 0, 80), picture("set/b/0.png", "L", 255, 80)
    main("certify", own(peak()), "set", *QUICK, "--out", "whole")
    assert lipsense.load("whole/model.safetensors").input_shape == (1, 80, 80)
    small = picture("set/b/1.png", "L", 255, 8)
    assert "--size" in refused(capsys, main, "predict", "whole/model.safetensors", small)
    assert "differ in size" in refused(capsys, main, "certify", "mine:net", "set", *QUICK)
    main("certify", "mine:net", "set", *QUICK, "--size", 4, "--out", "small")
    assert predicted("small/model.safetensors", small)[0]["class"] == "b"


def test_a_users_module_gets_the_files_own_channels(own, predicted, capsys):
    rgb, rgba = picture("a.png", "RGB", (250,) * 3), picture("b.png", "RGBA", (250, 250, 250, 0))
    assert predicted(own(peak(3)), rgb, *QUICK)[0]["class"] == "1"
    for name in rgba, picture("c.png", "L", 250), picture("d.png", "P", (250, 250, 250)):
        assert "--mode" in refused(capsys, main, "predict", "mine:net", name, *QUICK)
        assert predicted("mine:net", name, "--mode", "RGB", *QUICK)[0]["class"] == "1"
    assert predicted(own(peak(4)), rgba, *QUICK)[0]["class"] == "0"
    assert "--mode" in refused(capsys, main, "predict", own(peak(1)), rgb, *QUICK)


def test_a_users_module_gets_an_array_of_floats_in_its_own_order(own, predicted):
    x = np.zeros((1, 2, 2, 3), np.float32)
    x[0, 0, 0, 1] = 1
    np.save("x.npy", x)
    network = nn.Sequential(nn.Flatten(), linear([[0, 1] + [0] * 10], [-0.5]))
    assert predicted(own(network), "x.npy", *QUICK)[0]["class"] == "1"


@pytest.mark.parametrize(
    ("mode", "colour", "channels"),
    [
        ("RGBA", (60, 60, 60, 140), 3),
        ("LA", (60, 140), 1),
        ("CMYK", (60, 60, 60, 60), 3),
        ("RGB", (147, 147, 147), 1),
        ("L", (147,), 3),
    ],
)
@pytest.mark.parametrize(("norm", "side"), [("linf", 4), ("l2", 4), ("l2", 3), ("l2", 7)])
def test_a_radius_holds_for_every_value_in_the_file(predicted, mode, colour, channels, norm, side):
    model = brightness(0.5, (channels, 4, 4))
    (line,) = predicted(model, picture("a.tif", mode, colour, side), "--norm", norm)
    length = 1 if norm == "linf" else side * len(colour) ** 0.5
    step = int(float(line["radius"]) * 255 / length)
    assert step > 1
    corners = itertools.product(*[(value - step, value + step) for value in colour])
    files = [picture(f"all/{n}.tif", mode, corner, side) for n, corner in enumerate(corners)]
    assert [found["class"] for found in predicted(model, "all")] == [line["class"]] * len(files)


@pytest.mark.parametrize("size", [(1, 1), (2, 9), (3, 5), (5, 3), (6, 7), (11, 4)])
def test_an_l2_radius_allows_for_the_norm_of_resizing(predicted, size):
    """The classifier looks along the direction that resizing stretches most."""
    basis = torch.eye(size[0] * size[1], dtype=torch.float64).reshape(-1, 1, *size)
    _, gains, directions = torch.linalg.svd(nn.AdaptiveAvgPool2d(4)(basis).flatten(1))
    network = nn.Sequential(nn.Flatten(), linear(directions[:1].tolist(), [0.5]))
    made = {"dataset": "made up", "norm": "l2"}
    lipsense.save(lipsense.Classifier(network, input_shape=(1, 4, 4), settings=made), "m")
    Image.new("L", size[::-1]).save("a.png")
    exact = 0.5 / max(1, gains[0].item())
    assert 0.7 * exact < float(predicted("m", "a.png")[0]["radius"]) < exact


def test_16_bit_colour_that_is_read_as_8(predicted):
    """The least change of the file moves its decoded value by 1/255."""
    for value in 32767, 32768:
        pixels = np.full(48, value, ">u2").tobytes()
        Path(f"{value}.ppm").write_bytes(b"P6 4 4 65535\n" + pixels)
    low, high = predicted(brightness(0.5), "32767.ppm", "32768.ppm")
    assert (low["class"], high["class"]) == ("dark", "light")
    assert max(float(low["radius"]), float(high["radius"])) < 1 / 65535


def test_a_transparent_colour_has_no_radius(predicted):
    model = brightness(0.5)
    files = (picture(f"{v}.png", "RGB", (v, 9, 9), transparency=(9, 9, 9)) for v in (10, 9))
    opaque, clear = predicted(model, *files)
    assert (opaque["class"], clear["class"], float(opaque["radius"])) == ("dark", "light", 0)


def test_the_table_of_certify_covers_the_files_too():
    picture("set/light/0.png", "RGBA", (60, 60, 60, 140))  # 19/255 flips it
    picture("set/dark/0.png", "RGB", (100, 100, 100))
    main("certify", brightness(0.5), "set", "--eps", "19/255", "--out", "out")
    row = row_in("out")
    assert (row["eps"], row["clean"], row["certified"]) == (19 / 255, 1, 0.5)


def test_a_16_bit_pgm(predicted):
    Path("a.pgm").write_bytes(b"P5 4 4 65535\n" + np.full(16, 49151, ">u2").tobytes())
    (line,) = predicted(brightness(0.5, (1, 4, 4)), "a.pgm")
    assert (line["class"], float(line["radius"])) == ("light", pytest.approx(0.25, abs=0.005))


def test_two_column_orders_never_give_two_answers(own, predicted, capsys):
    files = table("uv.csv", "u,v", [(1, 5)]), table("vu.csv", "v,u", [(5, 1)])
    network = nn.Sequential(linear([[1, 0], [0, 1]]))
    assert "--features" in refused(capsys, main, "predict", own(network), *files, *QUICK)
    lines = predicted("mine:net", *files, *QUICK, "--features", "u", "v")
    assert [line["class"] for line in lines] == ["1", "1"]
    network.feature_names_in_, network.classes_ = np.array(["v", "u"]), np.array([-1, 1])
    assert [line["class"] for line in predicted("mine:net", *files, *QUICK)] == ["-1", "-1"]
    options = "predict", "mine:net", *files, "--features", "u", "v"
    assert "leave out --features" in refused(capsys, main, *options)


def test_a_model_saved_by_certify_keeps_its_columns_and_units(own, predicted):
    data = table("t.csv", "u,v,label", [(9, 0, "a"), (0, 4, "b")])
    budgets = table("b.csv", "v,u", [(3, 1)])
    model = own(nn.Sequential(linear([[1, 0], [0, 1]])))
    main("certify", model, data, "--budgets", budgets, *QUICK, "--out", "out")
    (line,) = predicted("out/model.safetensors", table("vu.csv", "v,u", [(0, 8)]))
    assert (line["class"], line["budget"]) == ("a", "linf 1 budgets")
    assert float(line["radius"]) == pytest.approx(2, rel=0.02)


def test_eps_means_the_same_for_a_users_module_everywhere(own, predicted):
    x = torch.randn(60, 2, dtype=torch.float64) / 10
    network = nn.Sequential(linear([[1, 0], [0, 1]]))
    rows = [(*row, int(row[1] > row[0])) for row in x.tolist()]
    main("certify", own(network), table("t.csv", "u,v,label", rows), *QUICK, "--out", "out")
    lines = predicted("mine:net", table("x.csv", "u,v", x.tolist()), *QUICK)
    expected = ((x[:, 0] - x[:, 1]).abs() > 0.2).tolist()
    assert row_in("out")["certified"] == sum(expected) / 60
    assert [line["certified"] == "1" for line in lines] == expected
    assert lipsense.certify(network, x.float(), eps=0.1).certified.tolist() == expected


def test_a_test_set_may_lack_a_class_and_never_shifts_the_others(own, capsys):
    model = own(nn.Sequential(linear(np.eye(3).tolist())))
    np.savez("a.npz", x=np.eye(3)[1:], y=[1, 2])
    named = table("t.csv", "p,q,r,label", [(1, 0, 0, "z"), (0, 0, 1, "x")])
    assert "--classes" in refused(capsys, main, "certify", model, named, *QUICK)
    for name, values in {"a": (255, 0, 0), "b": (0, 255, 0), "c": (0, 0, 255)}.items():
        picture(f"set/train/{name}/0.png", "RGB", values, 1)
    picture("set/test/c/0.png", "RGB", (9, 9, 200), 1)
    for n, options in enumerate([["a.npz"], [named, "--classes", "z", "y", "x"], ["set"]]):
        model = own(nn.Sequential(nn.Flatten(), linear(np.eye(3).tolist())))
        main("certify", model, *options, *QUICK, "--out", f"out{n}")
        assert row_in(f"out{n}")["clean"] == 1


@pytest.mark.parametrize("out", [[], ["--out", "a/b"], ["--out", "."], ["--out", "walks/x"]])
@pytest.mark.parametrize("name", ["sits", "runs"])
def test_results_never_become_samples(name, out):
    for (label, base), n in itertools.product([(name, 0), ("walks", 200)], range(5)):
        picture(f"{label}/{n}.png", "L", base + n)
    before = load_dataset(".")
    main("train", ".", "--epochs", 1, "--backend", "interval-net", *out)
    after = load_dataset(".")
    assert (after.classes, after.digest) == ([name, "walks"], before.digest)


def test_numbers_are_not_formulas(predicted):
    classes = ["-1", "+2.5e3", "-1+2"]
    lipsense.save(lipsense.Classifier(nn.Identity(), classes=classes), "m")
    np.save("x.npy", np.eye(3))
    assert [line["class"] for line in predicted("m", "x.npy")] == ["-1", "+2.5e3", "'-1+2"]


def test_a_huge_budget_gets_a_message(capsys):
    options = "predict", brightness(0.5), picture("a.png", "RGB", 0), "--eps", "1e308"
    assert "budget" in refused(capsys, main, *options)


def test_a_resumed_run_notices_that_files_gained_an_alpha_channel(capsys):
    def write(mode):
        for name, level in ("dark", 60), ("light", 200):
            picture(f"set/{name}/0.png", mode, (level, level, level, 255)[: len(mode)])

    options = "certify", brightness(0.5), "set", "--eps", 0.2, "--out", "out"
    write("RGB")
    main(*options)
    assert row_in("out")["certified"] == 1
    write("RGBA")
    assert "modes" in refused(capsys, main, *options)


@pytest.mark.parametrize(
    "parts", [("training_set", "test_set"), ("seg_train", "seg_test"), ("train", "holdout")]
)
def test_the_parts_of_a_data_set_are_not_taken_for_classes(parts):
    for level, (part, name) in enumerate(itertools.product(parts, ["cat", "dog"])):
        picture(f"set/{part}/{name}/0.png", "L", level)
    with pytest.raises(lipsense.InputError, match="name them train/ and test/"):
        load_dataset("set")


def test_an_orientation_that_only_xmp_states():
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    for level, (name, index) in enumerate(itertools.product("ab", range(5))):
        Path("set", name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 4), 20 * level).save(f"set/{name}/{index}.jpg", xmp=xmp)
    assert load_dataset("set").test.shape == (1, 6, 4)


def test_colour_bytes_are_not_reordered_for_a_module_that_runs_on_both_orders(own, capsys):
    np.save("x.npy", np.zeros((2, 5, 5, 3), np.uint8))
    net = own(nn.Sequential(nn.Flatten(), nn.Linear(75, 2)))
    assert "colours last" in refused(capsys, main, "predict", net, "x.npy", *QUICK)


def test_labels_and_row_numbers_are_never_features(own, predicted):
    file = table("t.csv", "Unnamed: 0.1,Unnamed: 0,u,label", [[0, 0, -0.5, 1]])
    (row,) = predicted(own(linear([[1.0]])), file, *QUICK)
    assert float(row["radius"]) == pytest.approx(0.5, abs=1e-3)


def test_true_and_1_are_not_two_classes():
    file = table("t.csv", "u,label", enumerate(["TRUE", "FALSE", "1", "0"] * 5))
    with pytest.raises(lipsense.InputError, match="one way"):
        load_dataset(file)
