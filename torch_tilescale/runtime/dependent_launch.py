"""The setting that turns programmatic dependent launch on for every kernel."""

import os

from torch_tilescale.lowering.launch import DependentLaunch
from torch_tilescale.runtime.errors import ArgumentError

VARIABLE = "TILESCALE_DEPENDENT_LAUNCH"
_SETTINGS: dict[str, DependentLaunch] = {"": "off", "0": "off", "1": "on", "prefetch": "prefetch"}


def setting() -> DependentLaunch:
    text = os.environ.get(VARIABLE, "").strip()
    if text not in _SETTINGS:
        raise ArgumentError(f"{VARIABLE} is {text!r}; it must be 0, 1 or prefetch.")
    return _SETTINGS[text]
