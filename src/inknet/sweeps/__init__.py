"""Hyperparameter search on one validation split."""
