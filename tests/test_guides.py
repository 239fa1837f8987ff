"""The code of the tutorial, and of the pages on layouts and debugging."""

import pathlib
import re
import runpy

import pytest

ROOT = pathlib.Path(__file__).parents[1]
CHOICE = 'device = "cuda" if torch.cuda.is_available() else "cpu"'


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_page(page, folder, device="cpu"):
    code = "\n".join(blocks(page, "python")).replace(CHOICE, f"device = {device!r}")
    (folder / "page.py").write_text(code)
    return runpy.run_path(str(folder / "page.py"))


@pytest.mark.parametrize("page", ["docs/tutorial.md", "docs/layouts.md"])
def test_a_page_runs_and_checks_itself(tmp_path, device, page):
    assert "assert_close" in blocks(page, "python")[-1]
    assert run_page(page, tmp_path, device)["x"].device.type == device


def test_the_call_of_an_example_runs(tmp_path, capsys):
    run_page("examples/README.md", tmp_path)
    assert float(re.findall(r"tensor\(([\d.]+)", capsys.readouterr().out)[0]) < 2**-6


def test_the_report_that_is_shown_is_the_real_one(tmp_path):
    report = run_page("docs/debugging.md", tmp_path)["report"].replace(f"{tmp_path}/", "")
    assert [f"{report}\n"] == blocks("docs/debugging.md", "text")
