"""The one job loop, and what it runs on."""
