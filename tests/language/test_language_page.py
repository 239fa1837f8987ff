import pathlib
import re
import runpy

import torch_tilescale.language as T

PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "language.md").read_text()


def test_the_code_runs(tmp_path, device):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    choice = 'device = "cuda" if torch.cuda.is_available() else "cpu"'
    assert choice in code and "assert_close" in code
    (tmp_path / "page.py").write_text(code.replace(choice, f"device = {device!r}"))
    assert runpy.run_path(str(tmp_path / "page.py"))["c"].device.type == device


def test_every_name_is_described():
    names = [name for name in T.__all__ if not name.startswith("WS")]
    assert [name for name in names if not re.search(rf"\b{name}\b", PAGE)] == []
