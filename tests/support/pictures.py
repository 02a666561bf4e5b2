"""Seeded pictures, and finding them in a request to any API."""

import base64
import io
import json
import random
import re

import PIL.Image


def picture(seed, kind="PNG", side=64):
    """Noise, which no compression hides."""
    file = io.BytesIO()
    PIL.Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(3 * side * side)).save(file, kind)
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def data_url(data, kind="png"):
    return f"data:image/{kind};base64,{b64(data)}"


def pictures_in(value):
    return [base64.b64decode(text) for text in re.findall(r'[",]([A-Za-z0-9+/]{1000,}=*)"', json.dumps(value))]


def stored_pictures(out):
    return sorted(file.read_bytes() for file in (out / "images").glob("*"))
