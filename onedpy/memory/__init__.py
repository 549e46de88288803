"""Data types, layouts, descriptors and the buffers that they describe."""
