"""Any text as LaTeX that prints it, in ASCII and with no package."""

from __future__ import annotations

import re
import unicodedata
from functools import cache

from graphprof.render.cells import printable
from graphprof.views.trusted import Latex

# pylatexenc leaves these as they are, or picks glyphs that the default fonts lack or that do not match the digits.
_OWN = {
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    "\xb5": r"\ensuremath{\mu}",
    "\xd7": r"\ensuremath{\times}",
}
# Half of pylatexenc's table needs packages, and it does not say which half. These need none.
_IN_THE_KERNEL = re.compile(
    "[#$%&\\\\^_{}~"
    "\xa1-\xaa\xac-\xb7\xb9\xba\xbc-\xbf\xc6\xd8\xdf\xe6\xf7\xf8\u0131\u0141\u0142\u0152\u0153"  # Latin
    "\u0391-\u03a1\u03a3-\u03a9\u03b1-\u03c9"  # Greek
    "\u2013\u2014\u2018\u2019\u201c\u201d\u2020-\u2022\u2026\u20ac\u2122"  # punctuation
    "\u2190-\u2195\u2212\u221e\u2248\u2260\u2264\u2265]"  # arrows and mathematics
)
# It also lacks many accented letters, such as pinyin's, so those are composed here.
_COMBINING = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENTS = dict(zip(_COMBINING, "`'^~=u.\"rHvc", strict=True))


@cache
def _character(char: str) -> str:
    if char in _OWN:
        return _OWN[char]
    if _IN_THE_KERNEL.match(char):
        from pylatexenc.latexencode import unicode_to_latex

        return unicode_to_latex(char, replacement_latex_protection="braces-after-macro")
    parts = unicodedata.normalize("NFD", char)
    if parts[0].isascii() and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1]]}{{{parts[0]}}}"
    return char if char.isascii() else f"[U+{ord(char):04X}]"


def escape(text: str) -> str:
    if isinstance(text, Latex):
        return _guarded(text.source)
    parts = re.split("(?<=-)(?=-)", printable(text))  # Two hyphens would join into a dash.
    escaped = "{}".join("".join(map(_character, part)) for part in parts)
    return _guarded(escaped)


def _guarded(source: str) -> str:
    return re.sub(r"^\s*[\[*]", r"{}\g<0>", source)  # After a line break these would be read as its options.


_MATHEMATICS = r"\$[^$\s](?:[^$]*[^$\s])?\$(?!\d)|\\\(.*?\\\)"
_WITH_A_KEY = r"\\(?:\w*cite\w*|\w*ref|label|url)\*?(?:\[[^]]*\])*\{[^{}]*\}"
_MARKUP = re.compile(rf"({_MATHEMATICS}|{_WITH_A_KEY}|\\.)|[%&#_^$<>|]|[^\0-\x7f]", re.DOTALL)


def sentences(text: str) -> str:
    """A caption or a note. Its commands and mathematics are kept, and a "%" or a "_" beside them is still text."""
    if isinstance(text, Latex) or not re.search(rf"\\[a-zA-Z%&#_]|{_MATHEMATICS}", text):
        return escape(text)

    def written(match: re.Match[str]) -> str:
        if match[1] is None:
            return _character(match[0])
        return re.sub(r"(?<!\\)%", r"\\%", match[0]) if match[0][0] == "$" else match[0]

    return _MARKUP.sub(written, text)
