"""The compiled convolution."""

from onedpy.backends.cpu.reference_convolution import ReferenceConvolution

CONVOLUTIONS = (ReferenceConvolution,)
