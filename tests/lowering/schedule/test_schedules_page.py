import re
import runpy
from pathlib import Path

import torch

PAGE = Path(__file__).parents[3] / "docs" / "schedules.md"


def test_the_example_multiplies_by_its_schedule(tmp_path, device):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    script = tmp_path / "example.py"
    script.write_text(code)
    with torch.device(device):
        names = runpy.run_path(str(script))
    assert names["kernel"].schedule == names["schedule"]
    expected = (names["a"].float() @ names["b"].float()).half()
    torch.testing.assert_close(names["c"], expected, rtol=2e-3, atol=2e-3)
