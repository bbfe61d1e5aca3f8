"""The jamming experiments' settings, and their command-line options."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from lipsense.cli.options import add_options, add_positional, count, whole, with_model
from lipsense.cli.parser import Parser
from lipsense.experiment.settings import Options

FIGURES = (*map(str, range(9, 17)), "table3", "section4")


@dataclass(frozen=True, kw_only=True)
class LinkOptions(Options):
    """What is not given is the checkpoint's, or else AWGN at 13 dB and an energy-limited jammer."""

    channel: str | None = None
    snr: Sequence[float] = ()  # models are trained at the first
    subcarriers: int | None = None
    estimate_mse: float | None = None
    threat: str | None = None
    subset: int | None = None
    stages: Path | None = None
    own_encoder: str | None = None
    seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class JammingSettings(LinkOptions):
    psr: Sequence[float] = (-30.0, -15.0, -10.0, -7.0, -4.0)
    encoder: Sequence[str] = ()
    noise: str = "received"
    scramble: bool = False


@dataclass(frozen=True, kw_only=True)
class FigureSettings(LinkOptions):
    figure: Sequence[str] = FIGURES
    reference: Path | None = None


@dataclass(frozen=True, kw_only=True)
class PredictSettings(LinkOptions):
    inputs: Sequence[str] = ()
    psr: float = -10.0
    noise: str = "received"
    csv: bool = False


def decibels(text: str) -> float:
    if not -100 <= (value := float(text)) <= 60:
        raise argparse.ArgumentTypeError(f"{text} is not from -100 to 60 dB")
    return value


def _add_channel(parser: Parser) -> None:
    add = parser.add_argument
    add("--channel", metavar="NAME", type=str.lower, help="awgn (default), rayleigh or rician:K")
    add(
        "--subcarriers",
        type=count,
        metavar="N",
        help="symbols take turns on N subcarriers that fade independently (default: 1)",
    )
    add(
        "--estimate-mse",
        type=float,
        metavar="V",
        help="the mean squared error of the receiver's channel estimate, such as 0.01 (default: 0)",
    )
    add(
        "--threat",
        choices=["energy", "peak"],
        help="what the PSR limits: the jammer's mean power (default), or each symbol's",
    )


def _add_noise(parser: Parser) -> None:
    parser.add_argument(
        "--noise",
        choices=["received", "ball"],
        help="centre the certificate on the received signal (default), or on the sent one with a "
        "ball that holds 99.9%% of the noise",
    )


def _add_link(parser: Parser, without: Sequence[str] = (), **helps: str) -> None:
    helps["epochs"] = "train the encoder for this many epochs"
    helps["weights"] = "the state dict of your own encoder"
    helps["dataset"] = "images as for lipsense train, or an .npz file of complex or I/Q symbols"
    helps["checkpoint"] = "certify this link; skip training"
    without = [*without, "budgets", "domain", "attributes"]
    helps["seconds"] = "train each sensing expert for this long, whatever its backend"
    add = add_options(parser, LinkOptions, without, **helps).add_argument
    add(
        "--own-encoder",
        metavar="MODULE:FACTORY",
        help="your trained torch module from inputs to symbols, in place of ours",
    )
    _add_channel(parser)
    add(
        "--subset",
        type=count,
        metavar="N",
        help="test images for CROWN (default: the preset's; 2 in figures)",
    )
    add(
        "--stages",
        type=Path,
        metavar="DIR",
        help="where trained parts are kept; runs may share it (default: stages/ in --out)",
    )


def _add_jamming(parser: Parser, without: Sequence[str] = ()) -> None:
    _add_link(
        parser,
        without,
        backend="the experts: orthogonal, groupsort, conv1d, linf-dist, sortnet, dense-ibp, "
        "dense-crown, interval-net, resnet or package.module:factory (default: one each for the "
        "radius, IBP and CROWN; conv1d resnet for I/Q arrays)",
        certifier="radius, interval, ibp, crown-ibp, cap, crown or alpha-crown "
        "(default: the experts' own, and radius, ibp and crown where they apply)",
        rules="a rule file, which gives each Lipschitz expert a reasoning layer",
    )
    add = parser.add_argument
    add(
        "--psr",
        nargs="+",
        type=decibels,
        metavar="DB",
        help="the jammer's power over the signal's (default: -30 -15 -10 -7 -4)",
    )
    add(
        "--snr",
        nargs="+",
        type=decibels,
        metavar="DB",
        help="signal-to-noise ratios to test at; links are trained at the first (default: 13)",
    )
    _add_noise(parser)
    add(
        "--scramble",
        action="store_true",
        help="add rows for a link that applies a secret random unitary to each message",
    )


def parse_jamming(description: str | None, argv: Sequence[str] | None) -> JammingSettings:
    _add_jamming(parser := Parser(description))
    modes = ["frozen", "noise-trained", "co-trained"]
    parser.add_argument(
        "--encoder",
        nargs="+",
        choices=modes,
        help="default: frozen; and co-trained too with --backend",
    )
    return JammingSettings(**parser.read(argv))


def parse_certify(parser: Parser, argv: Sequence[str] | None) -> JammingSettings:
    add_positional(parser, "checkpoint", "MODEL")
    add_positional(parser, "dataset", "DATA")
    _add_jamming(
        parser, ["checkpoint", "dataset", "backend", "epochs", "seconds", "preset", "rules"]
    )
    return JammingSettings(**with_model(parser, argv))


def parse_predict(parser: Parser, argv: Sequence[str] | None) -> PredictSettings:
    add_positional(parser, "checkpoint", "MODEL")
    add = parser.add_argument
    add(
        "inputs", nargs="*", metavar="FILE", help="images, or .npy or .npz files of symbols to send"
    )
    add("--psr", type=decibels, metavar="DB", help="the jammer's power to certify (default: -10)")
    add("--snr", nargs=1, type=decibels, metavar="DB", help="default: the link's")
    _add_channel(parser)
    _add_noise(parser)
    add("--certifier", nargs=1, type=str.lower, metavar="NAME", help="default: the experts' own")
    add("--seed", nargs=1, type=whole, metavar="N", help="of the fades and the noise (default: 0)")
    add("--csv", action="store_true", help="print CSV with every digit, in place of Markdown")
    add_options(parser, Options, [each.name for each in fields(Options) if each.name != "device"])
    if not (settings := PredictSettings(**with_model(parser, argv))).inputs:
        parser.error("name at least one FILE")
    return settings


def parse_figures(description: str | None, argv: Sequence[str] | None) -> FigureSettings:
    _add_link(
        parser := Parser(description), ["backend", "certifier", "rules", "checkpoint", "seconds"]
    )
    add = parser.add_argument
    add("--snr", nargs=1, type=decibels, metavar="DB", help="to train and test at (default: 13)")
    add("--figure", nargs="+", choices=FIGURES, help="default: all")
    add(
        "--reference",
        type=Path,
        metavar="CSV",
        help="published accuracies to draw beside ours: a column psr_db, and one for each curve",
    )
    return FigureSettings(**parser.read(argv))
