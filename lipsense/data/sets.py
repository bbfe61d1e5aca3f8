"""A training and a test set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from lipsense.data.ranges import with_ranges
from lipsense.data.samples import Split
from lipsense.data.splitting import hold_out_validation
from lipsense.io.files import digest_stream
from lipsense.io.metadata import DataLayout
from lipsense.threat import Domain

HELD_OUT = " (validation)"


@dataclass(frozen=True)
class Dataset:
    """A training and a test set, and what is known about their samples.

    `rules` names a shipped rule file. `shift` and `flip` are the augmentations that keep a label.
    A budget of eps lets feature i move by eps * units[i]. `whole` holds every sample if the test
    set was cut from one source. `overlap` counts the test samples that were dropped because they
    are training samples. `attributes` names the columns of each split's attribute labels.
    """

    name: str
    train: Split
    test: Split
    classes: list[str]
    rules: str | None = None
    shift: int = 0
    flip: bool = False
    domain: Domain = (0.0, 1.0)
    units: Sequence[float] | None = None
    whole: Split | None = None
    layout: DataLayout = field(default_factory=DataLayout)
    overlap: int = 0
    attributes: Sequence[str] = ()

    def for_validation(self, by_content: bool = True) -> "Dataset":
        """Test on a sixth of the training set, and train on the rest."""
        train, test = hold_out_validation(self.train, by_content)
        layout = with_ranges(self.layout, train) if self.layout.ranges else self.layout
        return replace(self, name=self.name + HELD_OUT, train=train, test=test, layout=layout)

    def filled(self, x: Tensor) -> Tensor:
        """The samples x, with a table's missing cells filled in as its model will fill them."""
        return self.layout.schema.filled(x) if self.layout.schema else x

    @cached_property
    def digest(self) -> str:
        def buffers() -> Iterator[Tensor]:
            for split in self.train, self.test:
                yield from split.chunks()
                yield split.y

        return digest_stream(tensor.contiguous().numpy() for tensor in buffers())

    def augment(self, x: Tensor) -> Tensor:
        """Shift each image by up to `shift` pixels, and mirror half of them if `flip`."""
        if self.shift:
            padded = torch.nn.functional.pad(x, [self.shift] * 4, mode="replicate")
            windows = padded.unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1)
            down, right = torch.randint(2 * self.shift + 1, (2, len(x)), device=x.device)
            x = windows[torch.arange(len(x), device=x.device), :, down, right]
        if self.flip:
            mirrored = torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5
            x = x.lerp(x.flip(3), mirrored.to(x.dtype))  # exact, and quicker than `where`
        return x
