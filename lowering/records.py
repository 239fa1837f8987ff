"""Turns the compiler's frozen dataclasses into JSON and back, with no pickle and no TVM."""

import dataclasses
import enum
import json
from typing import Any, TypeVar

_Record = TypeVar("_Record", bound=type)
_TYPES: dict[str, type] = {}


def record(cls: _Record) -> _Record:
    """Let `dumps` and `loads` handle this dataclass or enum."""
    _TYPES[cls.__name__] = cls
    return cls


def dumps(value: object) -> str:
    return json.dumps(_encode(value), separators=(",", ":"))


def loads(text: str | bytes) -> Any:
    """The inverse of `dumps`; sequences come back as tuples. Raises ValueError on other text."""
    try:
        return _decode(json.loads(text))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"not a TileScale record: {error!r}") from error


def _encode(value: object) -> object:
    if isinstance(value, enum.Enum):
        return {"type": type(value).__name__, "name": value.name}
    if dataclasses.is_dataclass(value):
        fields = {f.name: _encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {"type": type(value).__name__, "fields": fields}
    if isinstance(value, dict):
        return {"items": {key: _encode(item) for key, item in value.items()}}
    if isinstance(value, (tuple, list)):
        return [_encode(item) for item in value]
    return value


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item) for item in value)
    if not isinstance(value, dict):
        return value
    if "items" in value:
        return {key: _decode(item) for key, item in value["items"].items()}
    cls: Any = _TYPES[value["type"]]
    if "name" in value:
        return cls[value["name"]]
    return cls(**{key: _decode(item) for key, item in value["fields"].items()})
