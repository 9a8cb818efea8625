"""Where warptune keeps its files."""

import os
from pathlib import Path


def default_home() -> Path:
    """The folder to use unless WARPTUNE_HOME names another."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "warptune"
