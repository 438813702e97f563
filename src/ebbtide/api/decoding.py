"""Turning a table of a config file into a struct, with errors that say what to type instead."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from ebbtide.model.plugins import nearest

T = TypeVar("T")


def decode(table: object, kind: type[T], folder: Path, where: str) -> T:
    def path(wanted: type, value: Any) -> Path:
        if wanted is not Path or not isinstance(value, str):
            raise TypeError(f"expected a path, not {value!r}")
        return folder / Path(value).expanduser()

    _refuse_unknown(table, inspect.type_info(kind), where)
    try:
        return msgspec.convert(table, kind, dec_hook=path)
    except msgspec.ValidationError as error:
        raise ValueError(f"{str(error).replace('`$.', '`')} in {where}") from None


def _refuse_unknown(value: object, kind: inspect.Type, where: str) -> None:
    if isinstance(kind, inspect.UnionType):
        for option in kind.types:
            _refuse_unknown(value, option, where)
    elif isinstance(kind, inspect.ListType) and isinstance(value, list):
        for item in value:
            _refuse_unknown(item, kind.item_type, where)
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict):
        known = {field.encode_name: field.type for field in kind.fields if field.name[0] != "_"}
        for key, item in value.items():
            if key not in known:
                raise ValueError(f"unknown key {key!r} in {where}: {nearest(key, known)}")
            _refuse_unknown(item, known[key], where)
