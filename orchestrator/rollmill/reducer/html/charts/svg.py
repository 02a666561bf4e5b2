"""From a matplotlib figure to SVG that has no styles of its own, as the pages' security policy requires."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rollmill.terminal import plain

# As they are printed. In a page each becomes a class, which the style sheet colours for light or dark.
INK, MUTED, RULE, PAPER = "#1a1a1a", "#666666", "#dddddd", "#ffffff"
ACCENT, GOOD, BAD = "#0072b2", "#00805e", "#c24e00"
_CLASSES = {INK: "ink", MUTED: "muted", RULE: "rule", PAPER: "paper", ACCENT: "accent", GOOD: "good", BAD: "bad"}

STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rollmill",
    "font.size": 11,
    "text.parse_math": False,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": RULE,
    "axes.facecolor": "none",
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": RULE,
    "figure.facecolor": "none",
    "lines.solid_capstyle": "round",
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **{f"{axis}tick.color": MUTED for axis in "xy"},
    **{f"{axis}tick.{kind}.size": 0 for axis in "xy" for kind in ("major", "minor")},
    **{f"{axis}tick.major.pad": 6 for axis in "xy"},
}


@contextmanager
def canvas(width: int, height: int, margins: tuple[int, int, int, int]) -> Iterator[Axes]:
    """Sizes are in CSS pixels, and margins go left, bottom, right, top. Call `drawing` before leaving."""
    left, bottom, right, top = margins
    with style.context(["default", STYLE]):
        box = (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height)
        yield Figure((width / 72, height / 72), dpi=72).add_axes(box)


def drawing(axes: Axes) -> Element:
    """An artist whose gid is `KEY:anything` becomes a group with `data-mark="KEY"`."""
    output = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure
    figure.savefig(output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    root = ElementTree.fromstring(output.getvalue())
    for element in root.iter():
        element.tag, element.tail = element.tag.rpartition("}")[2], None
        if target := element.attrib.pop("{http://www.w3.org/1999/xlink}href", None):
            element.set("href", target)
        if element.tag == "g" and ":" in (gid := element.attrib.pop("id", "")):
            element.set("data-mark", gid.partition(":")[0])
        _restyle(element)
    root[:] = [child for child in root if child.find("style") is None]
    box = root.attrib["viewBox"]
    root.attrib = {"viewBox": box, **dict(zip(("width", "height"), box.split()[2:], strict=True))}
    return root


def _restyle(element: Element) -> None:
    classes = []
    for declaration in filter(None, element.attrib.pop("style", "").split(";")):
        name, _, value = (part.strip() for part in declaration.partition(":"))
        if value in _CLASSES:
            classes.append(f"{name}-{_CLASSES[value]}")
        elif not name.startswith("font"):
            element.set(name, value)
    if classes:
        element.set("class", " ".join(classes))


def inline(root: Element, description: str | None = None, tips: Mapping[str, str] | None = None) -> Markup:
    """Without a description the chart is hidden from screen readers, for when its numbers stand beside it."""
    root.attrib |= {"role": "img", "aria-label": description} if description else {"aria-hidden": "true"}
    for group in root.iterfind(".//g[@data-mark]"):
        if tips and (tip := tips.get(group.attrib["data-mark"])):
            ElementTree.SubElement(group, "title").text = plain(tip)
    return Markup(ElementTree.tostring(root, encoding="unicode"))
