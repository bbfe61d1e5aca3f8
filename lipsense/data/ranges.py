"""Statistics of a table's features, which leave out its missing cells."""

from dataclasses import replace

import torch

from lipsense.data.samples import Split
from lipsense.errors import InputError
from lipsense.io.metadata import DataLayout


def with_ranges(layout: DataLayout, train: Split) -> DataLayout:
    """The layout with each feature's range in `train`, and what fills a missing cell: the median,
    or the commonest category."""
    low, high = (torch.full(train.shape, way * torch.inf, dtype=torch.float64) for way in (1, -1))
    for x in train.chunks():
        low = low.minimum(x.nan_to_num(torch.inf).amin(0))
        high = high.maximum(x.nan_to_num(-torch.inf).amax(0))
    some = train.for_statistics()
    fill = some.nanmedian(0).values.fmax(low)
    for heading, span in layout.spans.items():
        if low[span.start] > high[span.start]:
            raise InputError(f"the column {heading!r} is empty in every training row; --ignore it")
        if heading in (layout.categories or ()):
            low[span], high[span] = 0, 1
        if span.stop > span.start + 1:
            fill[span] = 0
            fill[span.start + some[:, span].nansum(0).argmax()] = 1
    return replace(layout, ranges=torch.stack([low, fill, high], 1).tolist())


def deviations(split: Split, layout: DataLayout) -> list[float]:
    """Each feature's standard deviation, or 0 for a category."""
    first, schema = split[:1].x.double(), layout.schema
    first = schema.filled(first) if schema else first  # a constant feature is then exactly 0
    count = sum((~x.isnan()).sum(0) for x in split.chunks())
    mean = sum((x - first).nansum(0) for x in split.chunks()) / count
    squares = sum((x - first - mean).square().nansum(0) for x in split.chunks())
    found = torch.as_tensor(squares / count).sqrt().tolist()
    return schema.fixing_categories(found) if schema else found
