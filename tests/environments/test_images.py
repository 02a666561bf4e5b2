"""`Image`, and what a suite makes of one."""

import copy
import io
import pickle
from dataclasses import dataclass

import PIL.Image
import pytest
from pydantic import BaseModel, ConfigDict

from rollmill import Folder, Image, ImageError, InfrastructureError, InputError, Suite, Task, call
from rollmill_envs.content import as_content, as_text, images_in, with_mentioned, with_mentions_shown
from rollmill_envs.results import result_content
from tests.support.episodes import play
from tests.support.pictures import picture

A, B = Image(picture(1)), Image(picture(2))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_picture_is_known_by_its_bytes_and_held_once(tmp_path, kind):
    (tmp_path / "misnamed.txt").write_bytes(data := picture(0, kind))
    image = Image(tmp_path / "misnamed.txt")
    assert (image.data, image.media_type, image.width, image.height) == (data, f"image/{kind.lower()}", 64, 64)
    assert image is Image(bytearray(data)) is copy.deepcopy(image) is pickle.loads(pickle.dumps(image))
    with pytest.raises(ImageError, match=r"is damaged|is not a PNG"):
        Image(data[: len(data) // 2])


def test_a_bad_or_huge_image_is_refused_with_the_cause(tmp_path):
    PIL.Image.new("1", (8001, 8000)).save(wide := io.BytesIO(), "PNG")
    for source, cause in [
        (b"", "is not a PNG, JPEG, GIF or WebP"),
        (picture(0, "BMP"), "is not a PNG"),
        (picture(0) + bytes(20 << 20), "limit of 20 MiB"),
        (wide.getvalue(), "limit of 64,000,000 pixels"),
        (tmp_path / "gone.png", "gone.png cannot be read: No such file"),
        (tmp_path, "cannot be read: Is a directory"),
        (PIL.Image.new("1", (1, 1)), "takes a path or a file's bytes"),
    ]:
        with pytest.raises(ImageError, match=cause):
            Image(source)


def test_an_image_is_found_wherever_it_lies_in_a_result():
    @dataclass
    class Page:
        shot: Image

    class Checked(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        shot: Image

    a, b = f"[{A.label}]", f"[{B.label}]"
    assert a != b and result_content(A) is A
    assert result_content(part for part in ("before", A, "after", B)) == ["before", A, "after", B]
    assert result_content({"a": [A, B], "again": A}) == [f'{{"a":["{a}","{b}"],"again":"{a}"}}', f"{a}:", A, f"{b}:", B]
    assert result_content(Page(A)) == result_content(Checked(shot=A)) == [f'{{"shot":"{a}"}}', f"{a}:", A]
    assert result_content(["only", "text"]) == '["only","text"]'
    with pytest.raises(ImageError, match="return an Image"):
        result_content({"shot": PIL.Image.new("1", (1, 1))})


def test_a_suites_identity_follows_an_images_bytes_and_not_its_path(tmp_path):
    def identity(image):
        suite = Suite("s", state={"photos": {"p": image}}, tasks=[Task("t", ["Look.", image], says="x")])
        return suite.identity()["state"], suite.task_identity("t")["prompt"]

    (tmp_path / "a.png").write_bytes(A.data)
    assert identity(A) == identity(Image(tmp_path / "a.png"))
    assert set(identity(A)).isdisjoint(identity(B))


async def test_a_grade_names_an_image_of_the_state_and_compares_its_bytes():
    def put(db, seed: int):
        db["photos"]["p"] = {"shot": Image(picture(seed))}

    task = Task("t", "Hi.", solution=[call("put", seed=2)])
    suite = Suite("s", state={"photos": {"p": {"shot": A}}}, tools=[put], tasks=[task])
    (_, right), (_, wrong) = [await play(suite, [call("put", seed=seed)]) for seed in (2, 3)]
    assert right.passed and not wrong.passed
    assert [(change.before, change.after) for change in right.changes] == [(repr(A), repr(B))]


async def test_a_bad_picture_is_the_models_doing_only_if_it_had_a_say(tmp_path):
    def named(db, name: str):
        return Image(tmp_path / f"{name}.png")

    def wrapped(db, name: str):
        try:
            return Image(name.encode())
        except ImageError as error:
            raise ValueError("no picture") from error

    def drawn(db):
        return Image(db["out"] / "plot.png")

    def logo(db, size: str):
        return Image(tmp_path / "logo.png")

    tools, tasks = [named, wrapped, drawn, logo], [Task("t", "Go.", solution=[])]
    suite = Suite("s", state={"out": Folder(tmp_path)}, tools=tools, tasks=tasks)
    seen, _ = await play(suite, [call("named", name="./typo"), call("wrapped", name="junk"), call("drawn")])
    assert all(one.error and one.exception for one in seen)
    assert seen[2].text == "Error: The image plot.png cannot be read: No such file or directory."
    with pytest.raises(InfrastructureError, match=r"logo\.png cannot be read"):
        await play(suite, [call("logo", size="very large")])


@pytest.mark.parametrize("fields", [{"prompt": ["Look.", b"bytes"]}, {"prompt": []}, {"prompt": "x", "system": A}])
def test_a_task_refuses_what_is_no_prompt(fields):
    with pytest.raises(InputError, match="must be a string"):
        Suite("s", tasks=[Task("t", says="x", **fields)])


def test_only_the_given_images_come_back_where_text_mentions_them():
    for prompt in map(as_content, (A, [A, B], ["One:", A, "two:", B, "?"])):
        assert with_mentioned(as_text(prompt), images_in(prompt)) == prompt
    assert with_mentioned(f"[{B.name}]", images_in(as_content(A))) == f"[{B.name}]"


def test_an_image_that_only_a_system_message_mentions_is_still_shown():
    images = images_in(as_content([A, B]))
    system = {"role": "system", "content": f"Task: {as_text(images)}"}
    shown = with_mentions_shown([system, {"role": "user", "content": f"[{B.name}]\nGo."}], images)
    assert shown == [system, {"role": "user", "content": as_content([f"[{A.name}]:", A, B, "Go."])}]
    assert images_in(with_mentions_shown([system], images)[1]["content"]) == images
