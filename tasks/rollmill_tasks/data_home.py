"""Where benchmark data is kept."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def data_home() -> Path:
    """$ROLLMILL_DATA, or the user's cache directory. It may not exist yet."""
    chosen = os.environ.get("ROLLMILL_DATA")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("rollmill")
