import numpy as np
import pytest


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    """Seven PNG files of 9 x 11 and `list.txt` in the working directory. Gives their BGR pixels."""
    cv2 = pytest.importorskip("cv2")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my pictures").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(7, 9, 11, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        cv2.imwrite(f"my pictures/{index}.png", image)
    (tmp_path / "list.txt").write_text("".join(f"my pictures/{i}.png {i}\n" for i in range(7)))
    return pixels.transpose(0, 3, 1, 2)
