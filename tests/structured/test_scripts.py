"""The scripts for words, sums and tracks, on small made-up files."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from commands import refused
from lipsense import cli
from lipsense.data import Split
from lipsense.experiment.studies import groups, handwriting, sums, tracks
from lipsense.reporting import plots


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "as_files", lambda *_: {})  # drawing takes longer than the rest


def run(name, options):
    cli.study(name, "", f"{options} --backend groupsort --norm l2 --preset quick --out out".split())
    return json.loads(Path("out/results.json").read_text())["rows"]


def pictures(labels):
    """One bright pixel for each label, with noise."""
    noise = np.random.default_rng(0).integers(0, 40, (len(labels), 12))
    return (200 * np.eye(12)[labels] + noise).astype(np.uint8).reshape(-1, 3, 4)


def write_words():
    """The letters c and d look alike, and only the list tells them apart."""
    y = np.array([0, 2, 1, 3] * 60)
    x = pictures(y.clip(max=2))
    x[-4] = x[0]
    np.savez("letters.npz", x=x, y=y, word_length=[2] * 120, word_fold=np.arange(120) // 30)
    Path("words.txt").write_text("Mac\nebd\nit's\nother\n")


def test_a_word_list_settles_letters_that_look_alike(capsys):
    write_words()
    options = "--dataset letters.npz --lexicon words.txt --eps 0.1 --epochs 12"
    none, lexicon = run("words", options)
    assert (none["rule"], lexicon["rule"], lexicon["samples"]) == ("none", "lexicon", 30)
    assert none["clean"] < 0.8 < lexicon["certified"]
    first = next(csv.DictReader(Path("out", lexicon["certificates"]).read_text().splitlines()))
    assert (first["word"], first["reading"], first["label"]) == ("ac", "ac", first["prediction"])
    Path("words.txt").write_text("mac\n")
    assert "lexicon" in refused(capsys, run, "words", options)


def test_no_test_letter_or_test_track_is_trained_on():
    write_words()
    train, test, _ = handwriting.read_folds(Path("letters.npz"), 0, validation=False)
    assert len(train.lengths) == 90
    assert torch.cdist(train.letters.x.flatten(1), test.letters.x.flatten(1)).min() > 0.01
    write_tracks()
    whole, part = (tracks.split_tracks(Path("tracks.npz"), way) for way in (False, True))
    assert not set(whole.test.names) & {*whole.train.names, *part.train.names, *part.test.names}
    assert not set(part.test.names) & set(part.train.names)


def test_each_image_is_in_one_sum_and_only_the_sum_is_its_label():
    images = Split(torch.arange(23.0)[:, None], torch.arange(23) % 10)
    drawn = sums.draw_sums(images, 2, 2)
    assert len(drawn.x.unique()) == drawn.x.numel() == 20
    totals = (drawn.x.view(5, 4).long() % 10) @ torch.tensor([10, 1, 10, 1])
    assert torch.equal(drawn.y @ torch.tensor([10, 1]), totals)


def test_a_group_takes_the_worst_of_its_files():
    images = Split(torch.zeros(2, 1), torch.zeros(2), None, np.array([[1.0, 3, 0], [2, 1, 0]]))
    assert groups.grouped(images, torch.tensor([[0, 1]])).stretch.tolist() == [[2, 3, 0]]


def test_sums():
    y = np.arange(1500) % 10
    np.savez("digits.npz", x=pictures(y), y=y)
    (row,) = run("sums", "--dataset digits.npz --length 2 --eps 0.05 --epochs 25 --limit 30")
    assert (row["length"], row["samples"]) == (2, 30)
    assert row["certified"] > 0.8


def write_tracks():
    y = np.arange(200) // 100
    x = pictures(np.r_[y, y])
    np.savez(
        "tracks.npz",
        x_train=x[:200],
        y_train=y,
        track_train=np.arange(200) // 5,
        x_test=x[200:],
        y_test=y,
    )


def test_tracks():
    write_tracks()
    rows = run(
        "tracks",
        "--dataset tracks.npz --frames 5 --faults 0 2 3 --eps 0.02 --epochs 20 --evidence 0.5",
    )
    assert [(row["faults"], row["samples"]) for row in rows] == [(0, 8), (2, 8)]
    assert [row["certified"] for row in rows] == [1, 1]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("words", "--dataset letters.npz", "--lexicon"),
        ("words", "--dataset words.txt --lexicon words.txt", "cannot read"),
        ("words", "--dataset letters.npz --lexicon words.txt --fold 7", "fold 7"),
        ("tracks", "--dataset letters.npz", "track_train"),
        ("tracks", "--dataset letters.npz --frames 2 --faults 1", "half"),
    ],
)
def test_bad_input_is_named(name, options, cause, capsys):
    write_words()
    assert cause in refused(capsys, run, name, options)
