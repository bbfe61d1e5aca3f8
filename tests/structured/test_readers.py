"""Training, storing and misusing readers."""

import pytest
import torch
from torch import nn

import lipsense
from commands import refused
from lipsense import Classifier, InputError, Reader, Structure, cli, rules, train_reader
from lipsense.network.precision import Precision
from lipsense.structured import builders

TEXT = """
digit = {1, 2, 3}
total = {2, ..., 6}
A(digit!)
B(digit!)
Sum(total!)
Bright
A(a) ^ B(b) => Sum(a + b).
"""
WIRES = [("a", "digit", "A(*)"), ("b", "digit", "B(*)")]
DIGIT = {"digit": Classifier(nn.Identity())}
SOFTMAX = Precision("float32", "softmax")
X = torch.rand(4, 2, 3)


def noisy(digits):
    return nn.functional.one_hot(digits - 1, 3) + 0.1 * torch.randn(*digits.shape, 3)


@pytest.mark.parametrize(("backend", "norm"), [("interval-net", "linf"), ("groupsort", "l2")])
def test_sums_alone_teach_the_digits(backend, norm):
    torch.manual_seed(0)
    digits = torch.randint(1, 4, (256, 2))
    labels = digits.sum(1).double().index_fill(0, torch.arange(30), torch.nan)
    how = {"norm": norm, "eps": 0.05, "epochs": 25}
    reader = train_reader(
        Structure(TEXT, WIRES), noisy(digits), {"Sum": labels}, {"digit": backend}, **how
    )
    cert = reader.certify(x := noisy(digits), norm, 0.05, query="Sum", search=False)
    assert (cert.certified & (cert.prediction == digits.sum(1))).double().mean() > 0.9
    assert (reader(x, "A") == digits[:, 0]).double().mean() > 0.9


def test_two_backends_train_beside_a_fixed_sensor_and_are_stored(tmp_path, capsys):
    torch.manual_seed(0)
    digits, bright = torch.randint(1, 4, (256, 2)), torch.rand(256) < 0.5
    x = {
        "a": noisy(digits[:, 0]),
        "b": noisy(digits[:, 1]),
        "c": bright[:, None].float() - torch.rand(256, 2) / 4,
    }
    wires = [("a", "given", "A(*)"), ("b", "digit", "B(*)"), ("c", "light", ["Bright"])]
    given = nn.Sequential(lipsense.layers.Affine(5.0, 0.0))
    sensors = {"given": given, "digit": "groupsort", "light": "interval-net"}
    labels = {"Sum": digits.sum(1), "!Bright": ~bright}
    structure = Structure(TEXT, wires, limit=50.0)
    reader = train_reader(structure, x, labels, sensors, eps=0.02, epochs=20)
    assert (reader(x, "B") == digits[:, 1]).double().mean() > 0.9
    assert (reader(x, "Bright") == bright).double().mean() > 0.9
    lipsense.save(reader, path := tmp_path / "reader.safetensors")
    few = {name: part[:20] for name, part in x.items()}
    ours, stored = (each.certify(few) for each in (reader, lipsense.load(path)))
    assert (ours.radius > 0).all() and torch.equal(ours.radius, stored.radius)
    assert torch.equal(ours.prediction, stored.prediction)
    assert "lipsense.load" in refused(capsys, cli.main, ["export", str(path), "reader.onnx"])


def test_a_word_list_is_read_and_stored(tmp_path):
    (tmp_path / "words.txt").write_bytes("\ufeffab\r\n\r\n  ba \r\nab\r\nbé\r\nabb".encode())
    words = lipsense.read_words(tmp_path / "words.txt")
    assert words == ["ab", "ba", "bé", "abb"]
    reader = Reader(builders.word(2, ["a", "b"], words), {"symbol": nn.Sequential()})
    lipsense.save(reader, tmp_path / "reader")
    x = torch.tensor([[[3.0, 0], [1, 0]]])
    assert lipsense.load(tmp_path / "reader")(x, "Symbol").tolist() == [[0, 1]]


def test_a_string_reader_answers_in_the_models_order_of_classes():
    model = Classifier(nn.Identity(), classes=["2", "0", "1"])
    reader = lipsense.StringReader(model, rules.symbols(2, range(3)) + "!Symbol(0, 2).", 2)
    assert reader(torch.tensor([[[2.0, 0, 1], [2, 0, 1]]])).tolist() == [[2, 0]]


def test_a_hooked_reader_is_not_certified():
    model = Classifier(nn.Identity(), classes="012")
    string = lipsense.StringReader(model, rules.symbols(2, range(3)), 2)
    for reader in Reader(Structure(TEXT, WIRES), DIGIT), string:
        reader.register_forward_pre_hook(lambda _, given: -given[0])
        with pytest.raises(InputError, match="hook"):
            reader.certify(X)


def test_an_empty_batch():
    cert = Reader(Structure(TEXT, WIRES), DIGIT).certify(X[:0], query="Sum")
    assert cert.prediction.shape == cert.radius.shape == (0,)


def flags(sensor, more=""):
    return Reader(Structure("A\nB\nC\n" + more, [("a", "s", ["A", "B", "C"])]), {"s": sensor})


def test_a_variable_with_one_value():
    reader = flags(nn.Sequential(), 't = {5}\nu = {"a,!"}\nOnly(u, t!)')
    queries = 'Only("a,!", 5)', '!Only("a,!", 5)', "Only", 'Only("a,!", *)'
    assert [reader(X[:1, :1], query).item() for query in queries] == [1, 0, 5, 5]


def trained_on(labels):
    return train_reader(Structure(TEXT, WIRES), X, labels, {"digit": "groupsort"})


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda r: Structure(TEXT, [("a", "digit", "Bright")]), "list of atoms"),
        (lambda r: Structure(TEXT, [("a", "digit", "C(*)")]), "no atom like"),
        (lambda r: Structure(TEXT, [("a", "digit", ["Dark"])]), "no atom Dark"),
        (lambda r: Structure(TEXT, [*WIRES, ("c", "digit", "Sum(*)")]), "differ in their classes"),
        (lambda r: Structure("*Wet", [("a", "digit", ["Wet"])]), "Wet is closed-world"),
        (lambda r: flags(nn.Sequential(nn.Sigmoid())).certify(X[:, :1]), "must be a logit"),
        (lambda r: flags(Classifier(nn.Identity(), precision=SOFTMAX)), "ends in a softmax"),
        (lambda r: Structure(TEXT, WIRES, words=["ab"]), "Symbol"),
        (lambda r: Structure(TEXT, WIRES, limit=float("nan")), "limit"),
        (lambda r: builders.word(2, ["a", "b"], ["abb", "cc"]), "no word"),
        (lambda r: builders.word(2, ["a", "b"], "words.txt"), "read_words"),
        (lambda r: Reader(r.structure, {"other": nn.Sequential()}), "'digit'"),
        (
            lambda r: Reader(r.structure, {"digit": Classifier(nn.Identity(), classes="abc")}),
            "classes",
        ),
        (lambda r: r({"a": X[:, 0]}), "by name"),
        (lambda r: r({"a": X[:, 0], "b": X[:2, 1]}), "number of samples"),
        (lambda r: r(X[..., :2]), "2 scores for 3 atoms"),
        (lambda r: r(X * torch.nan), "NaN"),
        (lambda r: r(X, "A(d)"), "free variable"),
        (lambda r: r(X, "Dark"), "Dark"),
        (lambda r: r(X, "Bright).\n(A(1)"), "one line"),
        (lambda r: r.certify(X, faults=1), "limit"),
        (lambda r: r.certify(X, eps={"a": 0.1}), "each of"),
        (lambda r: r.certify(X, eps={"a": 0.1, "b": -1}), "negative"),
        (lambda r: r.attack(X, torch.full((4,), torch.nan), query="Sum"), "whole answer"),
        (lambda r: trained_on({"Sum": [2, 3, 4, 7]}), "sample 3 has the label 7"),
        (lambda r: trained_on({"Sum": [2, 3, 4, 6], "A": [1, 1, 1, 1]}), "sample 3 contradict"),
        (lambda r: trained_on({"Sum": [2, 3]}), "4 samples and 2 labels"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(InputError, match=cause):
        call(Reader(Structure(TEXT, WIRES), DIGIT))


def test_sensors_of_one_input_must_agree_on_its_domain():
    structure = Structure(TEXT, [("a", "one", "A(*)"), ("a", "two", "B(*)")])
    sensors = {"one": Classifier(nn.Identity(), domain=(0, 1)), "two": nn.Sequential()}
    with pytest.raises(InputError, match="differ in their domain"):
        Reader(structure, sensors).certify({"a": X[:, 0]})
