"""Reads the parameters of an address, among them the page that each list is at."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

from meta_harness.analysis.lookup import NotFoundError
from meta_harness.errors import InputError

Query = Mapping[str, str]
T = TypeVar("T")


def required(query: Query, name: str) -> str:
    if not query.get(name):
        raise InputError(f"The address needs `{name}=`.")
    return query[name]


def whole_number(query: Query, name: str, least: int) -> int:
    """`least` is also the default."""
    text = query.get(name, str(least))
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) < least:
        raise InputError(f"`{name}` must be a whole number from {least}.")
    return int(text)


class NoPageError(NotFoundError):
    """A list ends before the page that was asked for. `first` has the parameters of its first."""

    def __init__(self, number: int, first: Query) -> None:
        super().__init__(f"There is no page {number}: the list is shorter.")
        self.first = first


class Paging:
    """The page of one list. The parameter `name` holds its number, so several lists can share an address."""

    def __init__(self, query: Query, name: str = "page", size: int = 25) -> None:
        self._query = query
        self.name, self.size = name, size
        self.number = whole_number(query, name, 1)
        self.skip = (self.number - 1) * size
        self.total = 0
        self.is_counted = True
        """If not, the list has at least `total` items."""

    @property
    def last(self) -> int:
        return max(1, math.ceil(self.total / self.size))

    def of(self, total: int, *, is_counted: bool = True) -> Self:
        """Sets the length of the list. Raises NotFoundError if it ends before this page."""
        self.total, self.is_counted = total, is_counted
        if self.number > self.last:
            raise NoPageError(self.number, self.at(1))
        return self

    def cut(self, items: Sequence[T]) -> Sequence[T]:
        """This page of a whole list."""
        self.of(len(items))
        return items[self.skip : self.skip + self.size]

    def at(self, number: int) -> dict[str, Any]:
        """The parameters of the same address, with this list at another page."""
        return {**self._query, self.name: number if number > 1 else None}
