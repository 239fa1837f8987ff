import pytest
import torch

from torch_tilescale import doctor
from torch_tilescale.__main__ import main


def test_it_finds_all_that_is_needed(capsys):
    main(["doctor"])
    output = capsys.readouterr().out
    assert "FAULT" not in output and "it builds for sm_90a" in output


def test_it_says_what_to_install(monkeypatch, capsys, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILESCALE_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(doctor, "_IMPORT_TVM", "import no_such_tvm")
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "FAULT" in rows["C++"] and "apt install g++" in rows["C++"]
    assert "FAULT" in rows["TVM"] and "pip install" in rows["TVM"]
    assert "note" in rows["cache"] and "set TILESCALE_CACHE_DIR" in rows["cache"]
