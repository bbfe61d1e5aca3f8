"""The counterparts of the ROME paper's Table III and Section IV."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lipsense.cli.bench.timing import median_seconds
from lipsense.network import CHUNK
from lipsense.reporting.tables import Row, Table, grouped, left_out, summary
from rome_bridge.diagnostics import diagnose
from rome_bridge.experiment.figures import FigureSetup

_DIAGNOSED = -15.0, -8.0, -1.0


def costs(setup: FigureSetup, images: Tensor) -> list[Row]:
    """Parameters and float32 inference time of each model."""
    system, receiver = setup.system, setup.case("general")[0]
    encoder, generator = system.baseline().encoder, system.against_baseline()
    images, signal, detector = images[:CHUNK], setup.sent[:CHUNK], receiver.detector
    assert detector is not None
    probabilities = receiver.inspect(signal)[0].exp()
    experts = [setup.start] * len(receiver.members)
    models: dict[str, tuple[list[nn.Module], Callable[[], object]]] = {
        "APG": ([generator], lambda: generator(signal.new_ones(len(signal)))),
        "semantic encoder": ([encoder], lambda: encoder(images)),
        "base classifier": ([setup.start], lambda: setup.start(signal)),
        "detector": ([detector], lambda: detector(signal, probabilities)),
        "ROME, with its encoder": (
            [encoder, *experts, detector],
            lambda: receiver.surrogate(encoder(images)),
        ),
    }
    return [
        {
            "model": name,
            "million parameters": sum(p.numel() for m in parts for p in m.parameters()) / 1e6,
            "ms an image": 1000 * median_seconds(call, signal.device) / len(signal),
        }
        for name, (parts, call) in models.items()
    ]


def distortions(setup: FigureSetup, subset: Tensor) -> list[Row]:
    """Means over the subset. The ensemble has the weights that its detector gives under the APG."""
    receiver, rows = setup.case("general")[0], []
    torch.manual_seed(setup.seed)
    reception = setup.system.channel(setup.sent)[subset]
    names = [*(f"G{index}" for index in range(len(receiver.members))), "ROME"]
    for psr_db in _DIAGNOSED:
        weights = setup.level_probabilities("general", psr_db)[subset]
        found = diagnose(receiver, reception, psr_db, weights)
        measures = {
            "B (diagnostic)": found.distortion.norm(dim=2),
            "largest B (diagnostic)": found.worst_distortion.norm(dim=2),
            "r (diagnostic)": found.robustness,
        }
        rows += [
            {"model": f"{name} at {psr_db:g} dB"}
            | {heading: values[index].mean().item() for heading, values in measures.items()}
            for index, name in enumerate(names)
        ]
    return rows


def as_table(rows: list[Row]) -> Table:
    lines = []
    for seeds in grouped(rows, ["model"]):
        measures = [key for key in seeds[0] if key not in ("model", "figure", "seed", "overlap")]
        cells = {key: summary((row[key] for row in seeds), 1, 3) for key in measures}
        lines.append({"model": seeds[0]["model"], **left_out(seeds[0]), **cells})
    return Table(lines, words=1)
