"""Writes into existing leaves: one plan that checks everything, then one commit."""
