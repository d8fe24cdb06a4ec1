"""The graph as Mermaid and DOT, and as images through Graphviz."""

from __future__ import annotations

import re
import shutil
import subprocess
import textwrap

from graphprof.render.cells import LONE_UNDERSCORE, printable
from graphprof.views.picture import Picture

_MARKED, _LINE, _INK = "#b30000", "#8a8f98", "#1b1f24"


def _mermaid_text(text: str) -> str:
    return re.sub(rf"[^\w .,%()/]|{LONE_UNDERSCORE}|(?<=^\d)\.", lambda match: f"#{ord(match[0])};", printable(text))


def mermaid(picture: Picture) -> str:
    lines = ["flowchart LR", f"  %% {picture.legend}"]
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


def _quoted(*lines: str) -> str:
    from graphviz.quoting import escape, nohtml, quote

    # Graphviz reads HTML entities even in a plain label.
    return quote(nohtml("\\n".join(escape(printable(line).replace("&", "&amp;")) for line in lines)))


def dot(picture: Picture) -> str:
    font = 'fontname="Helvetica"'
    notes = [line for text in (*picture.caveats, picture.legend) for line in textwrap.wrap(text, 100)]
    lines = [
        "digraph graphprof {",
        f'  graph [rankdir=LR, nodesep=0.18, ranksep=0.35, pad=0.15, {font}, fontsize=9, fontcolor="#57606a",',
        f"    label={_quoted(' ', *notes)}];",
        f'  node [shape=box, style="rounded,filled", color="{_LINE}", fontcolor="{_INK}", {font}, fontsize=10];',
        f'  edge [color="{_LINE}", arrowsize=0.6, {font}, fontsize=9];',
    ]
    for index, box in enumerate(picture.boxes):
        lines.append(f'  n{index} [label={_quoted(box.label, box.figures)}, fillcolor="{box.fill}"];')
    for source, target, calls, marked in picture.arrows:
        look = f', color="{_MARKED}", penwidth=2' if marked else "" if calls else ", style=dashed"
        lines.append(f'  n{source} -> n{target} [label="{calls:,}"{look}];')
    return "\n".join([*lines, "}"])


def image(picture: Picture, form: str) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise FileNotFoundError(f"a {form} picture needs Graphviz: put its `dot` on the PATH, or save .dot or .mmd")
    command = [program, f"-T{form}", *(["-Gdpi=144"] if form == "png" else [])]
    done = subprocess.run(command, input=dot(picture).encode(), capture_output=True, check=False)
    if done.returncode:
        raise OSError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
