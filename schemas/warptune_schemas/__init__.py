"""The values that every part of warptune exchanges."""
