"""Tensor pieces that methods share. They depend on torch alone."""
