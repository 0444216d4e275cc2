"""The benchmarks of inference stay runnable."""

import re

import pytest

from align_det.data import load_split
from benchmarks import latency, tiles
from tests.training.runs import run_training


@pytest.mark.slow
def test_tiles_and_latency_benchmarks_print_tables(digits, tmp_path, monkeypatch, capsys):
    run, split = run_training(digits, tmp_path / "run", "train.max_iter=1"), load_split(str(digits), "val")
    monkeypatch.setattr(tiles, "_ZOOM", 2)
    tiles.compare(run, split, sahi=False, with_enlarged=True)
    assert capsys.readouterr().out.count(" s |") == 10
    monkeypatch.setattr(latency, "_PHOTOGRAPH_SIZE", (200, 150))
    monkeypatch.setattr(latency, "_VIDEO_SIZES", [(64, 48)])
    latency.measure(run, latency.write_inputs(split, tmp_path), tmp_path / "found")
    assert re.search(r"A video of 64x48 \|  \|  \| \d+ \| \d+ \|", capsys.readouterr().out)
