"""An agent that only keeps its gateway open for a benchmark, until its file is gone."""

import asyncio
import json
from pathlib import Path


async def agent(trial, marker: str) -> None:
    staged = Path(f"{marker}.new")
    staged.write_text(json.dumps([trial.gateway.base_url, trial.gateway.api_key]))
    opened = staged.rename(marker)
    while opened.exists():
        await asyncio.sleep(0.2)
