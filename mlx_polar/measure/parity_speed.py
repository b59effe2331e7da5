"""What `parity` times: the Polar format beside the stock one, and a large conversion."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5

from ..calibration import sampler
from ..conversion.forecast import Forecast, forecast
from ..formats import FORMATS
from ..formats.polar.layers import PolarLinear
from ..formats.polar.loading import decoding_seconds
from ..model.network import Network
from ..options import Options
from ..quant import trellis

NINE_B = {
    "model_type": "qwen3_5",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "vocab_size": 248_320,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": False,
}
"""Qwen3.5-9B's shape."""


def decoding() -> list[dict]:
    """One token through random layers. On a GPU there are too many to stay in its cache."""
    count, n = (16, 4096) if mx.default_device() == mx.gpu else (1, 1024)

    def dense() -> nn.Linear:
        (layer := nn.Linear(n, n, bias=False)).set_dtype(mx.bfloat16)
        return layer

    def polar(bits: int) -> PolarLinear:
        layer = PolarLinear(dense(), bits, 512, True, trellis.codebook(bits))
        layer.weight = mx.random.randint(0, 2**31 - 1, layer.weight.shape).astype(mx.uint32)
        return layer

    inputs = [mx.ones((1, n), mx.bfloat16)] * count
    stock = decoding_seconds([dense().to_quantized(64, 4) for _ in range(count)], inputs)
    rows: list[dict] = [{"format": "stock", "bits": 4, "kernel": True, "seconds": stock}]
    for bits in (2, 3, 4):
        layers = [polar(bits) for _ in range(count)]
        row = {"format": "polar", "bits": bits, "kernel": layers[0].has_kernel()}
        rows.append(row | {"seconds": decoding_seconds(layers, inputs)})
    return [row | {"weights": count * n * n, "speed": stock / row["seconds"]} for row in rows]


def nine_b() -> Forecast:
    """Of the default conversion. The model is lazy, so it takes no memory."""
    network = Network(qwen3_5.Model(qwen3_5.ModelArgs.from_dict(dict(NINE_B))))
    options = Options().suited_to(network.channels)
    writer = sampler.fitting(network.size, 2 * network.size)
    return forecast(
        network, 2 * network.size, writer, options, FORMATS["affine"], 4.5 / 8 * network.size
    )
