"""Reading a user's pod template, strictly: the API server would drop a misspelt field unseen."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import yaml
from lightkube.resources.core_v1 import Pod

# Kubernetes takes `cpu: 2` for `cpu: "2"` under these keys. lightkube's models do not.
_QUANTITIES = {"requests", "limits", "overhead", "sizeLimit", "divisor"}


def read_template(path: Path) -> Pod:
    try:
        documents = [d for d in yaml.safe_load_all(path.read_bytes()) if d is not None]
        return _pod_from(documents)
    except OSError as error:
        raise ValueError(f"pod_template {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"pod_template {path}: {error}") from None


def _pod_from(documents: list[Any]) -> Pod:
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise ValueError("it must hold one Pod, in YAML")
    given = _quote_quantities(documents[0])
    if given.get("kind", "Pod") != "Pod":
        raise ValueError(f"it must hold a Pod, not a {given['kind']}")
    pod = msgspec.convert(given, Pod)
    if problem := next(_unknown_fields(given, pod, "$"), None):
        raise ValueError(problem)
    if not pod.spec or not pod.spec.containers:
        raise ValueError("it has no spec.containers")
    return pod


def _quote_quantities(value: Any, quantity: bool = False) -> Any:
    if isinstance(value, dict):
        return {k: _quote_quantities(v, quantity or k in _QUANTITIES) for k, v in value.items()}
    if isinstance(value, list):
        return [_quote_quantities(item) for item in value]
    return str(value) if quantity and type(value) in (int, float) else value


def _unknown_fields(given: Any, model: Any, where: str) -> Iterator[str]:
    if isinstance(model, list):
        for index, (item, part) in enumerate(zip(given, model, strict=True)):
            yield from _unknown_fields(item, part, f"{where}[{index}]")
    elif isinstance(model, msgspec.Struct):
        fields = dict(zip(model.__struct_encode_fields__, model.__struct_fields__, strict=True))
        for key, value in given.items():
            if key in fields:
                yield from _unknown_fields(value, getattr(model, fields[key]), f"{where}.{key}")
            else:
                nearest = difflib.get_close_matches(key, fields, n=1)
                hint = f"; did you mean `{nearest[0]}`?" if nearest else ""
                yield f"unknown field `{key}` at `{where}`{hint}"
