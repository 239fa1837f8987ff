"""The parameters of torch's ops."""

from typing import Any


def parameter_defaults(op: Any) -> dict[str, Any]:
    """By name, in order. A parameter with no default has None."""
    return {parameter.name: parameter.default_value for parameter in op._schema.arguments}
