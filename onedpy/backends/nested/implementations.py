"""The implementations that every engine lists."""

from typing import Any

from onedpy.backends.nested.joins import NestedConcat, NestedSum
from onedpy.backends.nested.regrouped import NestedChannelNorm, NestedInnerProduct, NestedShuffle
from onedpy.primitives.composite import ChannelNorm, Concat, InnerProduct, LongSum, Shuffle

NESTED: dict[str, tuple[type[Any], ...]] = {
    Concat.kind: (NestedConcat,),
    LongSum.kind: (NestedSum,),
    Shuffle.kind: (NestedShuffle,),
    ChannelNorm.kind: (NestedChannelNorm,),
    InnerProduct.kind: (NestedInnerProduct,),
}
