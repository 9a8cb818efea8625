"""Chooses what to measure next. Takes values and returns values."""
