"""Attention on Hopper's matrix units: one kernel for a few queries, and one for many."""
