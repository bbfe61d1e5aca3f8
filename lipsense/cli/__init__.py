"""Entry points. They parse options before importing torch, and turn errors into one line."""

import argparse
import contextlib
import errno
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from lipsense.cli.options import TRAINING, add_options, add_positional, budget, count, with_model
from lipsense.cli.parser import Parser
from lipsense.cli.plugins import Command, is_model_file, plugged_in
from lipsense.cli.studies import parse_study
from lipsense.errors import DivergenceError, InputError, UnsoundCertificateError
from lipsense.experiment.settings import Settings

Arguments = Sequence[str] | None
_EXITS = """exit codes: 0 done; 1 stopped by a full disk, full memory or divergence; 2 bad input;
3 an attack broke a certificate; 130 interrupted"""


def _stop(code: int, cause: object) -> NoReturn:
    print(f"error: {' '.join(str(cause).splitlines())}", file=sys.stderr)
    sys.exit(code)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    sys.path.append("")  # lets an option name a module in the working directory
    try:
        yield
    except InputError as error:
        _stop(2, error)
    except UnsoundCertificateError as error:
        _stop(3, error)
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            _stop(1, f"{error}; make room, and the same command resumes")
        _stop(1 if error.errno == errno.ENOMEM else 2, error)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, DivergenceError):
            _stop(1, error)
        if isinstance(error, MemoryError) or "allocate" in str(error):
            _stop(1, f"out of memory: {str(error).rpartition(': ')[2][:200]}")
        raise
    except KeyboardInterrupt:
        _stop(130, "interrupted; the same command resumes")


def _run(options: dict[str, Any]) -> None:
    with plain_errors():
        from lipsense import distributed
        from lipsense.experiment import runner
        from lipsense.reporting.attributes import attribute_rows, attribute_table

        with distributed.joined():
            results = runner.Experiment(Settings(**options)).run()
            if not distributed.rank():
                if found := attribute_rows(results.rows):
                    print(f"\n{attribute_table(found).markdown()}", end="")
                print(results.summary())


def experiment(norm: str, description: str | None, argv: Arguments = None) -> None:
    """Train, certify and attack in `norm` as the options say, and print the table."""
    _run(add_options(Parser(description), Settings, ["norm"]).read(argv) | {"norm": norm})


def study(name: str, description: str | None, argv: Arguments = None) -> None:
    """Run the study of this name, and print its table."""
    settings = parse_study(name, description, argv)
    with plain_errors():
        print(
            importlib.import_module(f"lipsense.experiment.studies.{name}").run(settings).summary()
        )


def _train(parser: Parser, argv: Arguments) -> None:
    """train a model, then certify and attack it on held-out samples"""
    add_positional(parser, "dataset", "DATA")
    unused = ["dataset", "checkpoint", "weights", "classes", "sigma", "draws"]
    _run(add_options(parser, Settings, unused).read(argv))


def _certify(parser: Parser, argv: Arguments) -> None:
    """certify and attack models on labelled samples, and write the table"""
    text = "trained models, .onnx files or package.module:factory, and then the data as in train"
    parser.add_argument("names", nargs="*", metavar="MODEL... [DATA]", help=text)
    parser.add_argument("--checkpoint", nargs="+", help=argparse.SUPPRESS)  # for a settings file
    parser.add_argument("--dataset", help=argparse.SUPPRESS)
    options = add_options(parser, Settings, ["dataset", "checkpoint", *TRAINING]).read(argv)
    names, from_file = options.pop("names", []), options.pop("checkpoint", [])
    if len(names) > 1 and not is_model_file(Path(names[-1])):
        options["dataset"] = names.pop()
    if not (models := list(dict.fromkeys(map(Path, names or from_file)))):
        parser.error("name a MODEL")
    if len(models) == 1:
        return _run(options | {"checkpoint": models[0]})
    with plain_errors():
        from lipsense import distributed
        from lipsense.experiment.reports import certify_all

        with distributed.joined():
            summary = certify_all(models, Settings(**options))
            if not distributed.rank():
                print(summary)
    return None


def _report(parser: Parser, argv: Arguments) -> None:
    """merge finished runs into one table and one plot"""
    add = parser.add_argument
    add("runs", nargs="*", type=Path, metavar="RUN", help="output folders of train or certify")
    add("--out", type=Path, metavar="DIR", help="where it goes (default: a new folder in runs/)")
    if not (options := parser.read(argv)).get("runs"):
        parser.error("name at least one RUN")
    with plain_errors():
        from lipsense.experiment.reports import write_report

        print(write_report(**options))


def _predict(parser: Parser, argv: Arguments) -> None:
    """give each sample's class, certified radius and deciding rules"""
    add_positional(parser, "checkpoint", "MODEL")
    add = parser.add_argument
    add("inputs", nargs="*", metavar="FILE", help="images, folders of them, tables, .npy or .npz")
    add("--eps", type=budget, metavar="E", help="the budget to certify (default: the model's)")
    add("--certifier", type=str.lower, metavar="NAME", help="default: the model's own")
    add("--csv", action="store_true", help="print CSV with every digit, in place of Markdown")
    kept = {"norm", "budgets", "rules", "weights", "domain", "device"}
    kept |= {"ignore", "features", "classes", "size", "mode", "category_changes"}
    others = [f.name for f in fields(Settings) if f.name not in kept]
    units = "what eps counts for each feature (default: the trained model's, or else raw)"
    add_options(parser, Settings, others, budgets=units)
    options = with_model(parser, argv)
    if not (inputs := options.pop("inputs", None)):
        parser.error("name at least one FILE")
    as_csv = options.pop("csv", False)
    options |= {name: [options[name]] for name in ("eps", "certifier") if name in options}
    with plain_errors():
        from lipsense.cli.predict import predictions, report

        for text in report(predictions(Settings(**options), inputs), as_csv):
            print(text, end="")


def _export(parser: Parser, argv: Arguments) -> None:
    """write a model as ONNX or as a torch.export program, to run without lipsense"""
    parser.add_argument("model", type=Path, metavar="MODEL", help="a trained model")
    parser.add_argument("target", type=Path, metavar="OUT", help="a new .onnx or .pt2 file")
    options = parser.read(argv)
    with plain_errors():
        from lipsense.storage.export import export_file

        export_file(options["model"], options["target"])


def _reason(parser: Parser, argv: Arguments) -> None:
    """answer queries from a rule file, with bounds"""
    add = parser.add_argument
    add("rules", type=Path, help="a rule file in Alchemy or pracmln syntax")
    add("-e", "--evidence", type=Path, metavar="DB", help="a .db file of known atoms")
    add(
        "--closed-world",
        nargs="+",
        metavar="PREDICATE",
        help="their atoms are false unless the evidence lists them (default: they are unknown)",
    )
    add("-q", "--query", nargs="+", metavar="NAME", help="predicates or atoms (default: all open)")
    add(
        "--sensors",
        type=Path,
        metavar="CSV",
        help="one line a sample; a column ATOM or ATOM.logit holds logits, ATOM.probability "
        "probabilities, and ATOM.lower with ATOM.upper an interval; a column id names the samples",
    )
    add("--eps", type=budget, metavar="E", help="let every logit move by this much more")
    add(
        "--method",
        choices=["exact", "lagrangian", "local"],
        help="default: the tightest affordable",
    )
    add("--branches", type=int, metavar="N", help="tighten Lagrangian bounds")
    add("--steps", type=int, metavar="N", help="the work for each atom's local bounds")
    add("--most-probable", action="store_true", help="the likeliest world, and its radius")
    add(
        "--learn",
        nargs="+",
        metavar="PREDICATE",
        help="print the rules with the weights that best predict these from the other evidence",
    )
    add("--csv", action="store_true", help="print CSV with every digit, in place of Markdown")
    options = parser.read(argv)
    with plain_errors():
        from lipsense.cli.reason import Query, answer

        print(answer(Query(**options)), end="")


def _bench(parser: Parser, argv: Arguments) -> None:
    """time everything beside its peers"""
    add = parser.add_argument
    names = "kernels, shapes, trained, training, certifiers, reasoning, commands or receiver"
    add("--suite", nargs="+", metavar="NAME", help=f"{names} (default: all)")
    add(
        "--shape",
        nargs=3,
        type=count,
        metavar=("BATCH", "IN", "OUT"),
        help="the sizes for the suite kernels (default: 256 1024 1024, or larger on a GPU)",
    )
    add("--checkpoint", metavar="FILE", help="an MNIST model for the suite trained to time")
    add("--device", metavar="DEV", help="cpu, cuda, ... (default: cuda if there is one)")
    options = parser.read(argv)
    with plain_errors():
        from lipsense.cli import bench

        bench.report(**options)


_COMMANDS: dict[str, Command] = {
    command.__name__[1:]: command
    for command in (_train, _certify, _report, _predict, _export, _reason, _bench)
}


def main(argv: Arguments = None) -> None:
    first, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if command := _COMMANDS.get(first):
        command = plugged_in(first, rest) or command
        return command(Parser(command.__doc__, f"lipsense {first}"), rest)
    about = "Prove that no change within a budget alters a classifier's answer."
    overview = argparse.ArgumentParser("lipsense", description=about, epilog=_EXITS)
    commands = overview.add_subparsers(metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.__doc__)
    if first not in ("-h", "--help"):
        _stop(2, f"{first!r} is not one of the commands {', '.join(_COMMANDS)}")
    return overview.print_help()
