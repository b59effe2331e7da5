"""The steps of the recipe inside a conversion, against float64 formulas and invariants."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny_models
from polar_fixtures import edit_weights
from support import QUICK, TOKENS, own_text, stock_kl, stock_logits
from tiny_configs import BOS

import mlx_polar
from mlx_polar.calibration import cancellation, expert_statistics, sequential, solver
from mlx_polar.calibration.statistics import Statistics
from mlx_polar.checkpoint import writer
from mlx_polar.checkpoint.checkpoint import Checkpoint
from mlx_polar.conversion import passes
from mlx_polar.model import scoring
from mlx_polar.model.intercept import intercept
from mlx_polar.quant import chunks, linalg
from mlx_polar.quant.basis import Tilt


def activations(folder, tokens, layer):
    """The input of a layer of the second block, and that block's output, under stock mlx-lm."""
    model, seen = mlx_lm.load(str(folder))[0], {}
    model.set_dtype(mx.float32)

    def watch(name):
        def handler(call, *args, **kwargs):
            output = call(*args, **kwargs)
            seen[name] = args[0] if name == "input" else output
            return output

        return handler

    block = model.layers[1]
    with intercept(
        [(dict(block.named_modules())[layer], watch("input")), (block, watch("output"))]
    ):
        model(tokens)
    return [np.array(seen[name].flatten(0, 1)).astype(np.float64) for name in ("input", "output")]


@pytest.mark.parametrize("layer", ["self_attn.q_proj", "mlp.down_proj"])
def test_drift_cancellation_aims_at_the_ridge_solution(layer, llama, tmp_path, monkeypatch):
    """Only the embedding is rounded before the layer, so a stock model gives the drifted stream."""
    path, seen = f"model.layers.1.{layer}", {}
    pose, start = solver.Solver._pose, passes.Calibration.embedding

    def spy(self, paths, fold, stats):
        problem = pose(self, paths, None, stats)
        if path in paths:
            seen["target"] = np.array(problem.target(path, slice(0, 1), slice(None)))[0]
            seen["distinct"] = self.distinct_tokens
        return problem

    def only(self, rotation):
        seen["tokens"] = mx.concatenate([self.samples.held_back[:1], self.samples.calibration])
        return start(self, rotation)

    monkeypatch.setattr(solver.Solver, "_pose", spy)
    monkeypatch.setattr(passes.Calibration, "embedding", only)
    rounded = ("model.embed_tokens", path)
    rule = property(lambda model: lambda name, module: name in rounded)
    monkeypatch.setattr("mlx_lm.models.llama.Model.quant_predicate", rule, raising=False)
    mlx_polar.convert(llama, tmp_path / "out", rotate=False, dtype="float32", **QUICK)

    source = mx.load(llama / "model.safetensors")
    result = mx.load(tmp_path / "out" / "model.safetensors")
    table = mx.dequantize(
        *(result[f"model.embed_tokens.{k}"] for k in ("weight", "scales", "biases"))
    )
    drifted = tiny_models.save(tmp_path / "drifted", "llama")
    mx.save_safetensors(
        drifted / "model.safetensors", source | {"model.embed_tokens.weight": table}
    )
    (x, h), (x_hat, h_hat) = (activations(f, seen["tokens"], layer) for f in (llama, drifted))
    weight = np.array(source[f"{path}.weight"].astype(mx.float32)).astype(np.float64)
    n = weight.shape[1]
    if layer == "mlp.down_proj":
        size = np.sqrt((h**2).mean(1, keepdims=True))
        x_hat, gap, ridge = x_hat / size, (h - h_hat) / size, 0.4 + 12 * n / seen["distinct"]
    else:
        gap, ridge = x - x_hat, 0.02 + 2 * n / seen["distinct"]
    length = QUICK["sequence_length"]
    (unseen, x_hat), (unseen_gap, gap) = (np.split(rows, [length]) for rows in (x_hat, gap))
    # The mean first token counts as a fifth of all tokens.
    x_hat, gap = (np.r_[v, [v[::length].mean(0) * (len(v) / 5) ** 0.5]] for v in (x_hat, gap))
    hessian = x_hat.T @ x_hat
    fit = gap.T @ x_hat @ np.linalg.inv(hessian + ridge * hessian.trace() / n * np.eye(n))
    [share] = np.linalg.lstsq((unseen @ fit.T).reshape(-1, 1), unseen_gap.ravel())[0]
    change = min(share, 1) * (fit if layer == "mlp.down_proj" else weight @ fit)
    assert share > 0
    assert np.linalg.norm(seen["target"] - weight - change) < 0.01 * np.linalg.norm(change)


@pytest.mark.parametrize(("signal", "low", "high"), [(0, 0, 0.03), (10, 0.95, 1.001)])
def test_a_drift_that_the_input_cannot_predict_is_not_chased(signal, low, high):
    """On its own tokens a regression explains some of pure noise."""
    random = np.random.default_rng(0)
    x, noise = mx.array(random.normal(size=(2, 1024, 64)), mx.float32)
    gap = noise + signal * x[:, ::-1]
    (x, unseen), (gap, unseen_gap) = mx.split(x, [256]), mx.split(gap, [256])
    sums = (x.T @ x)[None], (gap.T @ x)[None]
    stats = Statistics(*sums, held_back=[{"hessian": unseen, "input_drift": unseen_gap}])
    found = cancellation.input_factor(stats, mx.zeros((1, 1)))
    assert low <= mx.linalg.norm(found) / mx.linalg.norm(linalg.ridge(*sums[::-1], 0.02)) <= high


def test_the_values_of_the_sink_are_kept_nearly_exact(llama, tmp_path, monkeypatch):
    """Every sample starts with the same token, as where a tokenizer adds one."""
    path = "model.layers.0.self_attn.v_proj"
    rule = property(lambda model: lambda name, module: name == path)
    monkeypatch.setattr("mlx_lm.models.llama.Model.quant_predicate", rule, raising=False)
    mlx_polar.convert(llama, tmp_path / "out", rotate=False, dtype="float32", **QUICK)

    def values(folder):
        model = mlx_lm.load(str(folder))[0]
        model.set_dtype(mx.float32)
        x = model.layers[0].input_layernorm(model.model.embed_tokens.weight[: BOS + 1])
        return model.layers[0].self_attn.v_proj(x)

    errors = mx.linalg.norm(values(tmp_path / "out") - values(llama), axis=-1)
    assert errors[BOS] < 0.25 * mx.median(errors)


def test_the_tilt_suits_an_untied_head_too(llama, tmp_path, monkeypatch):
    settings = {"layer_bits": {"*_proj": 8, "*embed_tokens": 8, "lm_head": 3}} | QUICK
    mlx_polar.convert(llama, tmp_path / "tilted", **settings)
    none = Tilt(*mx.quantize(mx.zeros((128, 128)), 32, 4))
    monkeypatch.setattr(Tilt, "fit", lambda *arguments: none)
    mlx_polar.convert(llama, tmp_path / "level", **settings)
    tilted, level = (stock_kl(llama, tmp_path / n, own_text(llama)) for n in ("tilted", "level"))
    assert tilted < 0.85 * level


def test_an_experts_hessian_weighs_each_token_by_its_routing_weight(tmp_path, monkeypatch):
    source = tiny_models.save(tmp_path / "source", "qwen3_moe", dtype="float32")
    path, seen = "model.layers.1.mlp.switch_mlp.down_proj", {}
    pose, start = solver.Solver._pose, passes.Calibration.embedding

    def spy(self, paths, fold, stats):
        seen[paths[0]] = stats.hessian
        return pose(self, paths, fold, stats)

    def only(self, rotation):
        seen["tokens"] = self.samples.calibration
        return start(self, rotation)

    monkeypatch.setattr(solver.Solver, "_pose", spy)
    monkeypatch.setattr(passes.Calibration, "embedding", only)
    rule = property(lambda model: lambda name, module: name == path)
    monkeypatch.setattr("mlx_lm.models.qwen3_moe.Model.quant_predicate", rule)
    mlx_polar.convert(source, tmp_path / "out", rotate=False, **QUICK)

    mlp = mlx_lm.load(str(source))[0].layers[1].mlp
    x, h = activations(source, seen["tokens"], "mlp")
    gates = np.exp(x @ np.array(mlp.gate.weight).T)
    shares = gates * (gates >= np.sort(gates)[:, [-mlp.top_k]])
    shares /= (shares if mlp.norm_topk_prob else gates).sum(1, keepdims=True)
    shares /= np.sqrt((h**2).mean(1, keepdims=True))
    for expert, found in enumerate(np.array(seen[path])):
        gate, up = (
            x @ np.array(mlp.switch_mlp[k].weight[expert]).T for k in ("gate_proj", "up_proj")
        )
        rows = gate / (1 + np.exp(-gate)) * up * shares[:, [expert]]
        assert np.linalg.norm(found - rows.T @ rows) < 1e-3 * np.linalg.norm(found)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", {"target_bpw": 4.6}), ("qwen3_moe", {}), ("qwen2", {"format": "polar", "bits": 8})],
)
def test_lower_size_limits_change_nothing(model_type, settings, tmp_path, monkeypatch):
    """Sums taken in another order flip some codes, so the errors are compared, not the bytes.

    On a trellis one flip changes every later code, so test_trellis.py covers that grid.
    """
    tied = model_type == "qwen2"
    source = tiny_models.save(tmp_path / "source", model_type, tie_word_embeddings=tied)
    whole = mlx_polar.convert(source, tmp_path / "whole", **settings, **QUICK)
    limits = [
        (chunks, {"CHUNK": 2**13, "WHOLE": 2**13}),
        (linalg, {"DISPATCH": 2**20}),
        (solver, {"RUN": 2**14, "RUN_ROWS": 96}),
        (expert_statistics, {"EXPERT_HESSIANS": 2**14}),
        (sequential, {"KEPT_BYTES": 0, "PASS_TOKENS": 128}),
        (passes, {"BATCH_TOKENS": 192}),
        (scoring, {"LOGITS": 2**13, "PASS_TOKENS": 64, "_HELD_WEIGHTS": 0}),
        (writer, {"SHARD_BYTES": 50_000}),
    ]
    for module, values in limits:
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    parts = mlx_polar.convert(source, tmp_path / "parts", **settings, **QUICK)
    assert [layer["bits"] for layer in parts["layers"].values()] == [
        layer["bits"] for layer in whole["layers"].values()
    ]
    exact = stock_logits(source)
    a, b = (stock_logits(tmp_path / name, trust_remote_code=True) for name in ("whole", "parts"))
    assert np.linalg.norm(b - exact) == pytest.approx(np.linalg.norm(a - exact), rel=0.05)


def test_a_released_network_raises(llama):
    used = Checkpoint(llama).network()
    used.forward(mx.array(TOKENS))
    with pytest.raises(RuntimeError, match="released"):
        used.forward(mx.array(TOKENS))


def test_a_router_and_its_experts_share_channel_scales(tmp_path):
    source = tiny_models.save(tmp_path / "source", "qwen2_moe", dtype="float32")
    norm = "model.layers.0.post_attention_layernorm.weight"

    def louder(weights):
        weights[norm] = weights[norm] * mx.where(mx.arange(weights[norm].size) % 16, 1, 8)

    edit_weights(source, louder)
    mlx_polar.convert(source, tmp_path / "out", bits=8, rotate=False, **QUICK)
    before, after = (mx.load(f / "model.safetensors")[norm] for f in (source, tmp_path / "out"))
    scales = np.array(before / after).reshape(-1, 16)
    assert scales[:, 0].min() > 1.2 * scales[:, 1:].mean()
    assert stock_kl(source, tmp_path / "out") < 0.01
