"""The graph as Mermaid and DOT, and as images through Graphviz."""

from __future__ import annotations

import re
import shutil
import subprocess
import textwrap

from graphprof.render.cells import LONE_UNDERSCORE, printable
from graphprof.render.sizes import COLUMN_IN, check_inches
from graphprof.views.picture import Picture
from graphprof.views.units import PLAIN_SIGNS, SIGNS

_MARKED, _LINE, _INK = "#b30000", "#8a8f98", "#1b1f24"
_PAD_IN, _TALLEST_IN = 0.02, 6
_LAYOUTS = [("LR", 24), ("TB", 12), ("LR", 12)]  # A direction, and the letters on a line of a box.
_SIGNS = {plain: SIGNS[mark] for mark, plain in PLAIN_SIGNS.items()}


def _mermaid_text(text: str) -> str:
    return re.sub(rf"[^\w .,%()/]|{LONE_UNDERSCORE}|(?<=^\d)\.", lambda match: f"#{ord(match[0])};", printable(text))


def mermaid(picture: Picture) -> str:
    lines = ["flowchart LR", f"  %% {picture.legend} {picture.note}".rstrip()]
    for index, box in enumerate(picture.boxes):
        # On one line, Mermaid would wrap the figures between a number and its unit.
        figures = re.sub("[<>~]", lambda sign: f"#{ord(sign[0])};", box.figures).replace(", ", "<br>")
        lines.append(f'  n{index}["{_mermaid_text(box.label)}<br>{figures}"]')
    if picture.caveats:  # A comment is not drawn.
        lines.append(f'  caveats["{"<br>".join(map(_mermaid_text, picture.caveats))}"]')
        lines.append("  style caveats fill:none,stroke-dasharray:3")
    for source, target, calls, marked in picture.arrows:
        lines.append(f"  n{source} {'==>' if marked else '-->' if calls else '-.->'}|{calls}| n{target}")
    lines += [f"  style n{i} fill:{box.fill},stroke:{_LINE},color:{_INK}" for i, box in enumerate(picture.boxes)]
    if marks := [str(index) for index, arrow in enumerate(picture.arrows) if arrow.marked]:
        lines.append(f"  linkStyle {','.join(marks)} stroke:#d7301f")
    return "\n".join(lines)


def _quoted(*lines: str, end: str = "") -> str:
    """`end` is what ends each line, if not a break that centres it."""
    from graphviz.quoting import escape, nohtml, quote

    # Graphviz reads HTML entities even in a plain label.
    return quote(nohtml((end or "\\n").join(escape(printable(line).replace("&", "&amp;")) for line in lines) + end))


def dot(picture: Picture) -> str:
    font = 'fontname="Helvetica"'
    notes = [line for text in (*picture.caveats, picture.legend, picture.note) for line in textwrap.wrap(text, 100)]
    settings = [
        f'graph [rankdir=LR, nodesep=0.18, ranksep=0.35, pad=0.15, {font}, fontsize=9, fontcolor="#57606a",',
        f"  label={_quoted(' ', *notes)}];",
        f"node [{font}, fontsize=10];",
        f"edge [arrowsize=0.6, {font}, fontsize=9];",
    ]
    return _source(picture, settings, [_quoted(box.label, box.figures) for box in picture.boxes], 2)


def _source(picture: Picture, settings: list[str], labels: list[str], bold_pt: float) -> str:
    lines = [
        f'node [shape=box, style="rounded,filled", color="{_LINE}", fontcolor="{_INK}"];',
        f'edge [color="{_LINE}"];',
        *settings,
    ]
    for index, (box, label) in enumerate(zip(picture.boxes, labels, strict=True)):
        lines.append(f'n{index} [label={label}, fillcolor="{box.fill}"];')
    for source, target, calls, marked in picture.arrows:
        look = f', color="{_MARKED}", penwidth={bold_pt}' if marked else "" if calls else ", style=dashed"
        lines.append(f'n{source} -> n{target} [label=" {calls:,}"{look}];')
    return "\n".join(["digraph graphprof {", *(f"  {line}" for line in lines), "}"])


def image(picture: Picture, form: str) -> bytes:
    return _graphviz(dot(picture), form)


def pdf(picture: Picture, width: float | None = COLUMN_IN) -> bytes:
    """The type keeps its size, so where the graph is wider than `width` it is the boxes that get fewer."""
    if width is None:
        return image(picture, "pdf")
    check_inches("width", width, 2)

    def fits(source: str) -> bool:
        across, down = map(float, _graphviz(source, "plain").split()[2:4])
        return across <= width - 2 * _PAD_IN and down <= _TALLEST_IN

    # The fonts are the machine's, so only Graphviz can tell how many letters of the notes go on a line.
    bare = picture._replace(boxes=[], arrows=[], note="...")
    letters = next((n for n in range(int(22 * width), 20, -4) if fits(_for_print(bare, n, *_LAYOUTS[0]))), 20)
    while True:
        for source in (_for_print(picture, letters, *layout) for layout in _LAYOUTS):
            if fits(source):
                return _graphviz(source, "pdf")
        if (count := len(picture.boxes)) == 1:
            return _graphviz(source, "pdf")
        picture = picture.smaller(min(count * 5 // 6, int(8 * width)))


def _for_print(picture: Picture, letters: int, direction: str, wrap: int) -> str:
    font = 'fontname="Times"'
    rest = "What is not drawn counts in the box that called it." if picture.note else ""
    notes = [line for text in (picture.legend, rest, *picture.caveats) for line in textwrap.wrap(text, letters)]
    label = _quoted(" ", *notes, end="\\l")
    settings = [
        f"graph [rankdir={direction}, nodesep=0.07, ranksep=0.1, pad={_PAD_IN}, margin=0, {font}, fontsize=7,",
        f'  fontcolor="#444444", labeljust=l, label={label}];',
        f'node [{font}, fontsize=7.5, style=filled, margin="0.04,0.025", width=0, height=0, penwidth=0.5];',
        f"edge [arrowsize=0.4, penwidth=0.6, {font}, fontsize=7];",
    ]
    labels = []
    for box in picture.boxes:
        figures = re.sub("[<>]=|~", lambda sign: _SIGNS[sign[0]], box.figures)
        labels.append(_quoted(*_broken(box.label, wrap), *([figures] if wrap > 20 else figures.split(", "))))
    return _source(picture, settings, labels, 1.3)


def _broken(name: str, letters: int) -> list[str]:
    """Into lines, after dots, underscores and spaces."""
    lines = [""]
    for part in re.findall(r"[^._ ]{1,20}[._ ]?|.", name, re.DOTALL):
        if lines[-1] and len(lines[-1] + part) > letters:
            lines.append("")
        lines[-1] += part
    return [line.strip() for line in lines]


def _graphviz(source: str, form: str) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise FileNotFoundError("this picture needs Graphviz: put its `dot` on the PATH, or save .dot or .mmd")
    command = [program, f"-T{form}", *(["-Gdpi=144"] if form == "png" else [])]
    done = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if done.returncode:
        raise OSError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
