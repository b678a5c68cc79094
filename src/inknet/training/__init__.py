"""Recipes, the training loop and its trainers."""
