"""Backbones behind one interface."""
