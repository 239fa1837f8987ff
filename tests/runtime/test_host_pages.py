import re
import runpy

import pytest


@pytest.mark.parametrize("page", ["compiling", "torch-ops"])
def test_the_code_runs(pytestconfig, tmp_path, device, page):
    text = (pytestconfig.rootpath / "docs" / f"{page}.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    choice = 'device = "cuda" if torch.cuda.is_available() else "cpu"'
    assert choice in code and "assert_close" in code
    (tmp_path / "page.py").write_text(code.replace(choice, f"device = {device!r}"))
    assert runpy.run_path(str(tmp_path / "page.py"))["y"].device.type == device
