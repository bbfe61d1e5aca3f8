"""Wrote the files beside it, with the packages of commit 74ccdc0. No later code may rewrite them.

Usage: python write.py EMPTY_FOLDER
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

import lipsense
import rome_bridge
from lipsense import Classifier, Interface, KnowledgeBase, Reasoner, cli, layers
from lipsense.backends import Backend, Recipe
from rome_bridge.detector import PowerDetector
from rome_bridge.generator import Generator
from rome_bridge.networks import Baseline, DecidingEncoder, Encoder, ResNet
from rome_bridge.recorded import Recorded

RULES = "c = {A, B, C}\nClass(c!)\nRound\nWet\n1.5 Round <=> Class(A)\n0.7 Wet => Class(B)\n"


class Tiny(Backend):
    def __init__(self, task):
        network = nn.Sequential(nn.Linear(task.input_shape[0], task.sensors))
        super().__init__(task, network, "interval", Recipe(4000, learning_rate=0.05))

    def loss(self, x, goal_at, progress):
        logits = self.network(x)
        return nn.functional.binary_cross_entropy_with_logits(logits, goal_at(logits).truth)


def dense(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))


def classifiers():
    chain = nn.Sequential(
        layers.Affine(torch.tensor([2.0, -3.0]), 0.5),
        nn.Conv2d(2, 4, 3, padding=2, dilation=2, groups=2, padding_mode="reflect"),
        nn.LeakyReLU(0.2),
        layers.Residual(
            nn.Sequential(layers.Residual(nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU()))),
            nn.Sequential(nn.Conv2d(4, 4, 1, bias=False)),
        ),
        nn.MaxPool2d(2, 1),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.PixelUnshuffle(2),
        nn.Hardtanh(-2, 3),
        nn.AdaptiveAvgPool2d(1),
        layers.GroupSort(4),
        nn.Flatten(),
        nn.Tanh(),
        nn.Unflatten(1, (4, 2, 2)),
        nn.Sigmoid(),
        *dense(16, 4),
    )
    distance = nn.Sequential(
        layers.Summaries(4), layers.LinfDistance(30, 6), layers.SortNetLayer(6, 3, keep=0.6)
    )
    halves = [[(0, 3), (0, 6)], [(3, 6), (0, 6)]]
    sensors = ["Class(A)", "Class(B)", "Class(C)", "Round"]
    kb = KnowledgeBase.parse(RULES, sensors, evidence="Wet")
    masking = Interface(limit=2.0, threshold=0.55, floor=0.05, mask=True)
    described = {"input_shape": (2, 6, 6), "domain": (0, 1), "classes": "ABC"}
    return {
        "chain": Classifier(chain, columns=[3, 0, 2], domain=(0, 1), classes="ABC"),
        "distance": Classifier(distance, **described),
        "masked": Classifier(
            layers.Regions(halves, [dense(36, 2), dense(36, 2)]),
            Reasoner(kb, sensors[:3], interface=masking),
            **described,
        ),
        "world": Classifier(
            layers.Regions(halves, [dense(36, 4), dense(36, 4)], summed=True),
            Reasoner(kb, sensors[:3], "world", Interface(limit=0.5)),
            **described,
        ),
    }


def links():
    def baseline():
        return Baseline(Encoder(2, 0.5, 0.25, 2, [(2, 1, 2)]), ResNet(2, 2, 3))

    def link(encoder, *receiver):
        made = {"backend": "own", "channel": "awgn", "snr_db": 13.0}
        return rome_bridge.Link(encoder, rome_bridge.Ensemble(*receiver), (2, 6, 6), "ABC", made)

    pair = [dense(18, 3), dense(18, 3)]
    return {
        "link-paper": link(baseline().encoder, pair, PowerDetector(2, 2, 1, 2)),
        "link-deciding": link(
            DecidingEncoder(baseline(), (2, 3, 3), 3.0), pair, dense(18, 2), [0.1, 0.4], [2, 9], 4
        ),
        "link-recorded": link(Recorded((8, 3, 3)), [dense(72, 3)]),
    }


@torch.no_grad()
def main():
    torch.manual_seed(0)
    found = {"images": (x := torch.rand(5, 2, 6, 6))}
    for name, model in classifiers().items():
        lipsense.save(model, f"{name}.safetensors")
        found[name] = model(x)
    smoothed = layers.Smoothed(dense(72, 3), 0.25, votes=30, samples=200, confidence=0.99)
    lipsense.save(Classifier(smoothed, input_shape=(2, 6, 6)), "smoothed.safetensors")
    for name, link in links().items():
        for module in link.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.2)
        rome_bridge.save(link, f"{name}.safetensors")
        found[f"{name}.sent"] = (sent := link.encode(x)).contiguous()
        found[name] = link.receiver(sent)
    rome_bridge.save(generator := Generator([3, 2, 2], 2, [(2, 1, 1)], True), "jammer.safetensors")
    torch.manual_seed(0)
    found["jammer"] = generator.eval()(torch.tensor([0.2, 0.7])).contiguous()

    table = (np.random.default_rng(0).normal(size=(60, 3)) * [1, 3, 0.2]).round(3)
    lines = (f"{u},{v},{w},{'dry' if u + v / 3 < 0 else 'wet'}\n" for u, v, w in table)
    Path("soil.csv").write_text("u,v,w,label\n" + "".join(lines))
    with torch.enable_grad():
        cli.main(["train", "soil.csv", "--backend", "write:Tiny", "--out", "results"])
    found["rows"] = torch.from_numpy(table).float()
    found["table"] = lipsense.load("results/model.safetensors")(found["rows"])
    save_file(found, "expected.safetensors")
    for plot in Path("results").glob("certified_accuracy.*"):  # larger than all the rest
        plot.unlink()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    main()
