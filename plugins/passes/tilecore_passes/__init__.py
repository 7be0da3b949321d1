"""Passes and analyses that more than one backend can use."""
