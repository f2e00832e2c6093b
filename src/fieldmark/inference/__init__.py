"""The saved model. Imports no training code."""
