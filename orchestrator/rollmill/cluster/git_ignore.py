"""Which files git ignores. Git itself is asked, so nested, local and global rules all count."""

import os
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from rollmill_envs.errors import InputError


def ignored_by_git(files: Iterable[str], home: Path) -> set[str]:
    """Of files under `home`. Outside a repository, the `.gitignore` files from there down count all the same."""

    @cache
    def root_of(folder: Path) -> Path:
        return next((one for one in (folder, *folder.parents) if (one / ".git").exists()), home.resolve())

    trees: defaultdict[Path, dict[Path, str]] = defaultdict(dict)
    for file in files:
        folder = Path(file).parent.resolve()
        trees[root_of(folder)][folder / Path(file).name] = file
    return {paths[path] for root, paths in trees.items() for path in _ignored(root, list(paths))}


def _ignored(root: Path, paths: list[Path]) -> list[Path]:
    if not shutil.which("git"):
        folders = {folder for path in paths for folder in path.parents if folder.is_relative_to(root)}
        if any((folder / ".gitignore").exists() for folder in folders):
            raise InputError(f"{root} has files for git to ignore, which must not go to workers: install git")
        return []
    names = b"".join(os.fsencode(path) + b"\0" for path in paths)
    check = ["check-ignore", "--stdin", "-z"]
    answer = _git(root, check, names) if (root / ".git").exists() else None
    if answer is None or answer.returncode > 1:  # also a repository that git distrusts, as it is another user's
        with TemporaryDirectory() as empty:
            _git(root, ["init", "--bare", empty])
            answer = _git(root, [f"--git-dir={empty}", f"--work-tree={root}", *check], names)
    if answer.returncode > 1:
        raise InputError(f"cannot tell which files under {root} git ignores: {os.fsdecode(answer.stderr).strip()}")
    return [Path(os.fsdecode(name)) for name in answer.stdout.split(b"\0") if name]


def _git(folder: Path, arguments: list[str], given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], cwd=folder, input=given, capture_output=True)
