"""Checks a kernel that has never run, such as a predicted one, before it gives results."""
