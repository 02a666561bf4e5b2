"""The Chromium on PATH, headless and kept from asking other hosts for anything."""

import shutil

CHROMIUM = shutil.which("chromium")
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def launch(playwright):
    return playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET)
