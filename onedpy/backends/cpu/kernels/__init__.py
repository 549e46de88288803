"""The CPU's kernels. Each is a Python function that emits one native routine."""
