import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs" / "choosing.md"


def test_the_page_s_code_runs(tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert {path.name for path in tmp_path.iterdir()} == {"report.html", "trace.json"}
