"""A server's token as the first part of its URL. Unlike a cookie, that is never sent to another port."""

import hmac
import secrets


def new_token() -> str:
    return secrets.token_hex(16)


def path_after(token: str, path: str) -> str | None:
    """The rest of a path that starts with the token, or None."""
    first, slash, rest = path[1:].partition("/")
    return slash + rest if hmac.compare_digest(first.encode(errors="replace"), token.encode()) else None
