import pytest


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    pytest.importorskip("plyvel")
    monkeypatch.chdir(tmp_path)
