"""Markup that the user vouches for. All other text is escaped."""

from __future__ import annotations

import re

_CITATION = re.compile(r"[~ ]?\\(?:[a-z]*cite[a-z]*|footnote|label)\*?(?:\[[^]]*\])*\{[^{}]*\}")


class Latex(str):
    r"""LaTeX in a name, a header, a cell or a caption: `Latex(r"Ours~\cite{x}")`.

    The LaTeX formats write `source` as it is. Everywhere else this is a string, here "Ours".
    Give `text` where that comes out badly, as it does for commands of your own.
    """

    source: str

    def __new__(cls, source: str, text: str | None = None) -> Latex:
        if not isinstance(source, str) or not isinstance(text, str | None):
            raise TypeError(f"Latex takes a string of LaTeX and, if you like, its plain text, not {(source, text)!r}")
        source = source.source if isinstance(source, Latex) else source
        self = super().__new__(cls, _plain(source) if text is None else text)
        self.source = source
        return self

    def __reduce__(self) -> tuple[type[Latex], tuple[str, str]]:
        return Latex, (self.source, str(self))

    def __eq__(self, other: object) -> bool:
        """Names that differ only in their citations stay two keys of a dict."""
        return super().__eq__(other) is True and (not isinstance(other, Latex) or self.source == other.source)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _plain(source: str) -> str:
    from pylatexenc.latex2text import LatexNodes2Text

    text = LatexNodes2Text().latex_to_text(_CITATION.sub("", source))
    return " ".join(re.sub(r"\^(?=[\u2020\u2021*\u2217])", "", text).split()) or source


def as_text(name: object) -> str:
    """`str`, but markup stays markup."""
    return name if isinstance(name, Latex) else str(name)
