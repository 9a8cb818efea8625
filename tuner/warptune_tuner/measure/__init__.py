"""Builds, checks and times candidates in child processes."""
