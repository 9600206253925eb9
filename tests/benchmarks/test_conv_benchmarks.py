import json

import pytest

from benchmarks import conv_routes, gpu
from benchmarks.conv_layers import Layer, draw_layers
from dpgrad.grad_samplers.conv.cost import CPU_PRICES
from tests.oracle import DEVICE

TINY = [Layer(2, 4, 4, (5, 5), groups=2), Layer(2, 2, 3, (4,), kernel=4, stride=2, transposed=True)]


def test_layer_draws_repeat_and_cover_every_rank():
    layers = draw_layers(40, seed=1)
    assert layers == draw_layers(40, seed=1) != draw_layers(40, seed=0)
    assert {len(layer.size) for layer in layers} == {1, 2, 3}


def test_route_benchmark_scores_the_model_and_fits_every_price(monkeypatch, capsys):
    monkeypatch.setattr(conv_routes, "draw_layers", lambda *_: TINY)
    conv_routes.main(["--repeats", "1", "--fit"])
    report, prices = capsys.readouterr().out.split("CPU_PRICES =")
    assert "of 2 layers" in report
    assert json.loads(prices).keys() == CPU_PRICES.keys()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gpu_benchmark_times_right_contenders_and_marks_a_wrong_one(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "LAYERS", TINY)
    monkeypatch.setattr(gpu, "whole_unfold", lambda *args, right=gpu.whole_unfold: 1.1 * right(*args))
    gpu.main(["--device", DEVICE, "--seconds", "0.001", "--skip-steps", "--output", str(tmp_path)])
    for cells in json.loads((tmp_path / "layers.json").read_text())["layers"].values():
        wrong = cells.pop("unfold + einsum")
        assert wrong["status"] == "wrong" and wrong["error"] == pytest.approx(0.1, abs=0.01)
        assert all(cell.get("ms", 0) > 0 for cell in cells.values()), cells
    assert "| dpgrad |" in (tmp_path / "layers.md").read_text()
