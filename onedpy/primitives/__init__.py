"""Attributes, problems and dispatch: everything about a primitive but its device code."""
