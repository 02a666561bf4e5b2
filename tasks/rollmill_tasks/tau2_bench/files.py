"""The pinned files of upstream's, in the layout of a checkout."""

from functools import cache
from pathlib import Path

from rollmill_tasks.data_home import data_home
from rollmill_tasks.upstream.pinned import Pin, PinnedFile, install_pinned, read_pin, read_pinned

VERSION = "1.0.1"
PACKAGE = "src/tau2"
DOMAINS = "data/tau2/domains"


@cache
def pin() -> Pin:
    return read_pin(Path(__file__).with_name("pinned.json"))


def data_folder() -> Path:
    return data_home() / "tau2-bench"


def install(folder: Path, source: str | None = None) -> None:
    install_pinned(pin(), folder, source)


def files_of(domain: str | None) -> list[PinnedFile]:
    """All that one domain needs, or every domain."""
    own = f"{DOMAINS}/{domain}/" if domain else ""
    return [file for file in pin().files if file.path.startswith(own) or not file.path.startswith(DOMAINS)]


def files_under(checkout: Path, folder: str) -> list[Path]:
    """In the order of their names, whatever the file system, and without files that a user has added."""
    return [checkout / file.path for file in pin().files if file.path.startswith(f"{folder}/")]


def has_data(folder: Path, domain: str | None = None) -> bool:
    return all((folder / file.path).is_file() for file in files_of(domain))


def verify(checkout: Path, domain: str | None) -> None:
    """Trials share rows in a way that is safe with this very code, so no other version is run."""
    ours = checkout == data_folder()
    fix = "Run `rollmill data get tau2-bench --force` to restore it." if ours else None
    for file in files_of(domain):
        read_pinned(pin(), checkout, file, fix)
