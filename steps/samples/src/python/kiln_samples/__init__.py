"""Reads samples, and scores what a built model makes of them."""
