"""The text of a function, as it was when the function was marked.

Tracing may come hours later, and must not pick up an edit that the process has not imported.
"""

import inspect
import linecache
import types
import weakref

# By identity: code objects compare equal even where the annotations in their bodies differ.
_files: dict[int, list[str]] = {}


def remember_source(code: types.CodeType) -> None:
    """The functions inside it are remembered too."""
    if id(code) in _files:
        return
    linecache.checkcache(code.co_filename)
    _files[id(code)] = linecache.getlines(code.co_filename)
    weakref.finalize(code, _files.pop, id(code), None)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            remember_source(inner)


def source_lines(code: types.CodeType) -> tuple[list[str], int]:
    """Its lines, and the number of the first. Raises OSError if there are none."""
    remember_source(code)
    if rest := _files[id(code)][code.co_firstlineno - 1 :]:
        return inspect.getblock(rest), code.co_firstlineno
    return inspect.getsourcelines(code)  # It also asks the module's loader, as a zip file needs.
