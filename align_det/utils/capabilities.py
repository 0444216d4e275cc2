"""Class attributes that declare an optional feature, and that a subclass loses when it overrides the implementation."""

from collections.abc import Callable
from typing import Any


class Capability:
    """A boolean class attribute that is True unless a subclass overrides one of `methods`.

    A subclass whose overrides support the feature declares that by setting the attribute to True.

    Args:
        methods: the methods of the declaring class that implement the feature, or that it must agree with.
    """

    def __init__(self, *methods: Callable[..., Any]) -> None:
        self.method_names = [method.__name__ for method in methods]

    def __set_name__(self, owner: type, name: str) -> None:
        self.declaring_class = owner

    def __get__(self, instance: object, owner: type) -> bool:
        return all(getattr(owner, name) is getattr(self.declaring_class, name) for name in self.method_names)
