"""Layers with proven Lipschitz constants, as ordinary `nn.Module`s."""

from lipsense.layers.affine import Affine
from lipsense.layers.branches import Concat, Residual
from lipsense.layers.centering import BatchCentering
from lipsense.layers.distance import LinfDistance, SortNetLayer
from lipsense.layers.groupsort import GroupSort, MaxMin, Sort
from lipsense.layers.linear import (
    AOLConv2d,
    OrthogonalConv2d,
    OrthogonalLinear,
    RowL1Conv2d,
    RowL1Linear,
)
from lipsense.layers.moves import Pad, Permute, Slice
from lipsense.layers.muon import StiefelMuon
from lipsense.layers.pooling import Centering2d, L2Pool2d, ScaledGlobalAvgPool2d
from lipsense.layers.rectifiers import Abs, ConcatReLU
from lipsense.layers.regions import Regions
from lipsense.layers.smoothed import MajorityVote, Smoothed
from lipsense.layers.stiefel import (
    HalfAbs,
    RollChannels,
    StiefelConv1d,
    StiefelConv2d,
    StiefelLinear,
)
from lipsense.layers.summaries import Summaries

__all__ = [
    "AOLConv2d",
    "Abs",
    "Affine",
    "BatchCentering",
    "Centering2d",
    "Concat",
    "ConcatReLU",
    "GroupSort",
    "HalfAbs",
    "L2Pool2d",
    "LinfDistance",
    "MajorityVote",
    "MaxMin",
    "OrthogonalConv2d",
    "OrthogonalLinear",
    "Pad",
    "Permute",
    "Regions",
    "Residual",
    "RollChannels",
    "RowL1Conv2d",
    "RowL1Linear",
    "ScaledGlobalAvgPool2d",
    "Slice",
    "Smoothed",
    "Sort",
    "SortNetLayer",
    "StiefelConv1d",
    "StiefelConv2d",
    "StiefelLinear",
    "StiefelMuon",
    "Summaries",
]
