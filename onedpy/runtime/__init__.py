"""Engines, streams and events, and the contract that a back end fulfils."""
