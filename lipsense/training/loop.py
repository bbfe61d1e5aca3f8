"""The shared training loop. It resumes, and splits each batch over torchrun's processes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lipsense import distributed
from lipsense.backends import Recipe
from lipsense.devices import device_of, training_dtype, work_clock
from lipsense.errors import DivergenceError, InputError
from lipsense.io.container import Tensors, within
from lipsense.io.resuming import ResumeStore
from lipsense.layers.muon import StiefelMuon, stiefel_weights

SAVE_SECONDS = 20.0
_READ_SECONDS = 1.0  # between readings of the loss on a GPU, each of which waits for its work
Optimisers = dict[str, torch.optim.Optimizer]  # by their names in a saved state
LossOn = Callable[[Tensor, float], Tensor]


class _Loss(nn.ModuleList):
    """DistributedDataParallel wants the loss as a module's forward pass."""

    loss_on: LossOn

    def forward(self, rows: Tensor, progress: float) -> Tensor:
        return self.loss_on(rows, progress)


@dataclass
class Progress:
    """`order` is this epoch's shuffle, of which `step` batches are done."""

    order: Tensor
    step: int = 0
    seen: int = 0
    seconds: float = 0.0


def _snapshot(modules: nn.Module, optimisers: Optimisers) -> Tensors:
    tensors = {f"modules.{name}": tensor for name, tensor in modules.state_dict().items()}
    for key, optimiser in optimisers.items():
        for index, entries in optimiser.state_dict()["state"].items():
            tensors |= {f"{key}.{index}.{name}": tensor for name, tensor in entries.items()}
    if (device := next(modules.parameters()).device).type == "cuda":
        tensors["cuda"] = torch.cuda.get_rng_state(device)
    return tensors | {"random": torch.get_rng_state()}


def _restore(modules: nn.Module, optimisers: Optimisers, tensors: Tensors) -> None:
    modules.load_state_dict(within(tensors, "modules"))
    for key, optimiser in optimisers.items():
        indices = {int(name.split(".")[0]) for name in within(tensors, key)}
        state = {index: within(tensors, f"{key}.{index}") for index in indices}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    torch.set_rng_state(tensors["random"])
    if "cuda" in tensors and (device := next(modules.parameters()).device).type == "cuda":
        torch.cuda.set_rng_state(tensors["cuda"], device)


def _adamw(groups: Sequence[tuple[nn.Module, float]], recipe: Recipe) -> torch.optim.AdamW:
    entries = []
    for module, share in groups:
        orthogonal = set(stiefel_weights(module))
        free = [p for p in module.parameters() if p not in orthogonal]
        apart = [p for p in free if recipe.vector_share and p.ndim == 1]
        rest = [p for p in free if not (recipe.vector_share and p.ndim == 1)]
        entries.append({"params": rest, "share": share, "weight_decay": recipe.weight_decay})
        if recipe.vector_share:
            entries.append(
                {"params": apart, "share": share * recipe.vector_share, "weight_decay": 0}
            )
    return torch.optim.AdamW(entries, betas=(0.9, 0.99), eps=1e-10, fused=True)


def _optimisers(groups: Sequence[tuple[nn.Module, float]], recipe: Recipe) -> Optimisers:
    """Muon for the weights of Stiefel layers, and AdamW for all other parameters."""
    optimisers: Optimisers = {"optimiser": _adamw(groups, recipe)}
    for index, (module, share) in enumerate(groups):
        if weights := stiefel_weights(module):
            muon = StiefelMuon(module, dtype=training_dtype(weights[0].device))
            muon.param_groups[0]["share"] = share * recipe.muon_rate / recipe.learning_rate
            optimisers[f"muon{index}"] = muon
    return optimisers


def optimise(
    groups: Sequence[tuple[nn.Module, float]],
    loss_on: LossOn,
    count: int,
    recipe: Recipe,
    *,
    seconds: float | None = None,
    label: str = "train",
    resume_store: ResumeStore = ResumeStore(),  # noqa: B008
) -> Progress:
    """Minimise `loss_on(rows, progress)` over `count` rows, in shuffled batches of nearly one size.

    `groups` pairs each module with its share of the learning rate. They end in eval mode.
    """
    modules = _Loss(module for module, _ in groups).train()
    optimisers = _optimisers(groups, recipe)
    modules.loss_on, per_epoch = loss_on, max(1, round(count / recipe.batch_size))
    done, size = Progress(torch.empty(0), per_epoch), distributed.size()
    if count // per_epoch < size:
        raise InputError(f"a batch of {count // per_epoch} cannot be shared by {size} processes")
    if saved := distributed.lead(resume_store.read):
        _restore(modules, optimisers, saved[1])
        done = Progress(saved[1]["order"], **saved[0]["done"])
    shared = nn.parallel.DistributedDataParallel
    step = shared(modules, find_unused_parameters=True) if size > 1 else modules

    def progress() -> float:
        return done.seconds / seconds if seconds else done.seen / recipe.samples

    def save() -> None:
        numbers = {name: value for name, value in vars(done).items() if name != "order"}
        resume_store.write(
            {"done": numbers}, _snapshot(modules, optimisers) | {"order": done.order}
        )

    def check_losses() -> None:
        if losses:
            mean = distributed.mean(torch.stack(losses).double().mean().cpu()).item()
            if not math.isfinite(mean):
                raise DivergenceError(f"training diverged at {progress():.0%}: the loss is {mean}")
            bar.set_postfix_str(f"loss {mean:.3f}", refresh=False)
            losses.clear()

    losses: list[Tensor] = []  # those not yet checked
    clock = work_clock(device_of(modules))
    start, saved_at, read_at = clock() - done.seconds, done.seconds, done.seconds
    shape = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    bar = distributed.progress_bar(total=1.0, desc=label, bar_format=shape)
    with bar, distributed.sharing_batches():
        while progress() < 1:
            if done.step == per_epoch:
                done.order, done.step = distributed.gather(lambda: torch.randperm(count))[0], 0
            least, longer = divmod(count, per_epoch)
            rows = done.order[done.step * least + min(done.step, longer) :]
            rows = rows[: (least + (done.step < longer)) // size * size]
            for optimiser in optimisers.values():
                for group in optimiser.param_groups:
                    group["lr"] = group["share"] * recipe.rate_at(progress())
            loss = step(rows[distributed.rank() :: size], progress())
            losses.append(loss.detach())
            # Every process must read the same time, since it decides when they communicate.
            now = distributed.mean(torch.tensor(clock() - start, dtype=torch.float64)).item()
            if loss.is_cpu or now >= min(read_at + _READ_SECONDS, saved_at + SAVE_SECONDS):
                read_at = now
                check_losses()
            for optimiser in optimisers.values():
                optimiser.zero_grad()
            loss.backward()
            if recipe.clip is not None:
                nn.utils.clip_grad_norm_(modules.parameters(), recipe.clip)
            for optimiser in optimisers.values():
                optimiser.step()
            done.step, done.seen, done.seconds = done.step + 1, done.seen + len(rows), now
            if done.seconds >= saved_at + SAVE_SECONDS:
                saved_at = done.seconds
                distributed.lead(save)
            bar.update(min(progress(), 1.0) - bar.n)
        check_losses()
    if not all(bool(parameter.isfinite().all()) for parameter in modules.parameters()):
        raise DivergenceError("training diverged: a weight is a NaN or an infinity")
    modules.eval()
    return done
