"""Shared helpers that depend on no other package of inknet."""
