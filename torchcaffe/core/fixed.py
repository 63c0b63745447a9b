"""Members of a built net that refuse a change which would not reach its passes."""

from typing import Any, ClassVar, NoReturn, TypeVar

from ..errors import UsageError

_Item = TypeVar("_Item")


def refuse_change(*_: object, **__: object) -> NoReturn:
    raise UsageError(
        "a net's blobs and layers cannot be replaced, added or removed once it is built. Write "
        "into a blob with `blob.data[...] = other.data`, share weights with `share_with`, or "
        "edit the prototxt"
    )


class FixedList(list[_Item]):
    append = extend = insert = pop = remove = clear = reverse = sort = refuse_change
    __setitem__ = __delitem__ = __iadd__ = __imul__ = refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)


class FixedDict(dict[str, _Item]):
    update = setdefault = pop = popitem = clear = refuse_change
    __setitem__ = __delitem__ = __ior__ = refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


class FixedAttributes:
    """The attributes that `_fixed` names can be set once."""

    _fixed: ClassVar[tuple[str, ...]]

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._fixed and name in vars(self):
            raise AttributeError(f"the {name!r} of a {type(self).__name__} is read-only")
        super().__setattr__(name, value)
