"""Makes the data folder from the pinned files."""

from pathlib import Path

import msgspec

from rollmill_tasks.tau_bench.data.convert import convert
from rollmill_tasks.tau_bench.data.layout import pin
from rollmill_tasks.upstream.pinned import install_pinned


def install(folder: Path, source: str | None = None) -> None:
    manifest = {"upstream_manifest.json": msgspec.json.format(msgspec.json.encode(pin()), indent=1)}
    install_pinned(pin(), folder, source, lambda files: convert(files) | manifest)
