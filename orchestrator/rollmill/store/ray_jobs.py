"""Running as a Ray Job, whose working directory is an upload that Ray deletes."""

from pathlib import Path

_UPLOADS = ("runtime_resources", "working_dir_files")


def lasting(path: Path) -> Path:
    """Make a path absolute. One inside an upload moves to the home directory, where the next submission finds it."""
    path = path.absolute()
    for upload in path.parents:
        if upload.parts[-3:-1] == _UPLOADS:
            return Path.home() / path.relative_to(upload)
    return path
