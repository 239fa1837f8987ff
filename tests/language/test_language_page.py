import pathlib
import re
import runpy

import pytest

import torch_tilescale.language as T

DOCS = pathlib.Path(__file__).parents[2] / "docs"
RESULTS = {"language": "c", "threads": "c", "clusters": "y", "peers": "y"}
PAGES = {name: (DOCS / f"{name}.md").read_text() for name in RESULTS}


@pytest.mark.parametrize(("page", "result"), RESULTS.items())
def test_the_code_runs(tmp_path, device, page, result):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    choice = 'device = "cuda" if torch.cuda.is_available() else "cpu"'
    assert choice in code and "assert_close" in code
    (tmp_path / "page.py").write_text(code.replace(choice, f"device = {device!r}"))
    assert runpy.run_path(str(tmp_path / "page.py"))[result].device.type == device


def test_every_name_is_described():
    names = [name for name in T.__all__ if not name.startswith("WS")]
    text = "".join([*PAGES.values(), (DOCS / "layouts.md").read_text()])
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []
