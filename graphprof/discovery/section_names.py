"""The nodes of sections. Their number is bounded, since a service may make up a name for each request."""

from __future__ import annotations

import weakref

from graphprof.discovery.catalog import Catalog
from graphprof.tracing.paths import Site

MAX_SECTIONS = 1_000
OTHER_SECTIONS = "other sections"


class Claim:
    """A name has its node for as long as something holds this."""

    def __init__(self, site: Site) -> None:
        self.site = site


class SectionNames:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._claims: dict[str, Claim] = {}
        self._free: dict[str, Site] = {}  # By the name that each still bears.

    def claim(self, name: str) -> Claim:
        if name not in self._claims and len(self._claims) >= MAX_SECTIONS:
            name = OTHER_SECTIONS
        if name not in self._claims:
            self._claims[name] = Claim(self._free.pop(name) if name in self._free else self._new_site(name))
        return self._claims[name]

    def _new_site(self, name: str) -> Site:
        if not self._free:
            return Site(self._catalog.add_node(name, "section"), "section", is_model=False, is_root=True)
        site = self._free.popitem()[1]
        self._catalog.rename(site.node, name)
        return site

    def reset(self) -> None:
        """Free the names that no block or decorated function is using."""
        sites = {name: claim.site for name, claim in self._claims.items()}
        in_use, self._claims = weakref.WeakValueDictionary(self._claims), {}
        self._claims = dict(in_use)
        self._free.update({name: site for name, site in sites.items() if name not in self._claims})
