"""Models of Hugging Face's transformers on onedpy's kernels. docs/transformers.md describes them.

`from_pretrained` quantises a float model as it loads, or loads a quantised checkpoint as it is.
Importing this package also lets transformers' own `from_pretrained` take an `OnedpyConfig`, and
`attn_implementation="onedpy"`.
"""

from onedpy.transformers import attention  # noqa: F401  (It registers itself.)
from onedpy.transformers.config import OnedpyConfig
from onedpy.transformers.loading import from_pretrained

__all__ = ["OnedpyConfig", "from_pretrained"]
