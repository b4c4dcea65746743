"""Page accounting."""

from collections import OrderedDict


class PagePool:
    """Reference-counted pages. A labelled page outlives its last reference, until its space is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._references: dict[int, int] = {}
        self._free: list[int] = []
        self._untouched = 0  # Pages from here on were never handed out, so a huge pool costs nothing to make.
        self._idle: OrderedDict[int, None] = OrderedDict()  # Labelled and unreferenced, least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._label_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._references)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.size - self.in_use

    def references(self, page: int) -> int:
        return self._references.get(page, 0)

    def allocate(self) -> int:
        """One of the `available` pages."""
        if self._free:
            page = self._free.pop()
        elif self._untouched < self.size:
            page, self._untouched = self._untouched, self._untouched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._label_of.pop(page)]
        self._references[page] = 1
        return page

    def retain(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._references[page] = self.references(page) + 1

    def release(self, pages: list[int]) -> None:
        """The last page goes first, so that a prefix is evicted from its end."""
        for page in reversed(pages):
            if remaining := self._references.pop(page) - 1:
                self._references[page] = remaining
            elif page in self._label_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def label(self, page: int, label: bytes) -> None:
        """Let `find` return a page whose contents are final. Of two with one label, the first stays."""
        if self._page_of.setdefault(label, page) == page:
            self._label_of[page] = label

    def unlabel(self, label: bytes) -> None:
        if (page := self._page_of.pop(label, None)) is None:
            return
        del self._label_of[page]
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)

    def labels(self) -> list[bytes]:
        return list(self._page_of)

    def find(self, label: bytes) -> int | None:
        return self._page_of.get(label)
