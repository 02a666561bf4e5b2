from rollmill.sweep.code import code_digest

SOURCE = '''
async def tool(db, *names: str, limit=3):
    """Look."""
    match names:
        case [first, *_] if (count := len(db)) > limit:
            return f"{first!r:>{limit}} of {count}"
    return [name async for name in db if name is not None]
'''


def test_a_digest_is_the_same_under_every_python(tmp_path):
    (tmp_path / "suite.py").write_text(SOURCE)
    assert code_digest([str(tmp_path / "suite.py")]) == "e33372865f091f0d413d59a9269a2f27"
