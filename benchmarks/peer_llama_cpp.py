"""Quantize a model with llama.cpp, and expand the result into a float16 mlx-lm checkpoint.

One scorer can then judge every peer. The quantized size goes to `peer.json`. Needs the `gguf`
package, and `llama-quantize` on PATH. Supports GPT-2, Llama and Granite's mixtures of experts.

The importance matrix is `llama-imatrix`'s: each input channel's sum of squares, for each expert.
MLX gathers it, which is many times quicker on a CPU.
"""

import argparse
import functools
import hashlib
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlx_polar.checkpoint.checkpoint import Checkpoint

# isort: split
import gguf
import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import load, save

from mlx_polar.model.experts import routed
from mlx_polar.model.intercept import intercept

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
}


class Source:
    """An mlx-lm model, and its tensors' names in a GGUF.

    Rows are quantized one by one, so they can keep mlx-lm's order.
    """

    def __init__(self, path: str) -> None:
        self.checkpoint = Checkpoint(path)
        self.folder = self.checkpoint.folder
        self.model, self.tokenizer, self.config = load(self.folder, lazy=True, return_config=True)
        self.kind = self.config["model_type"]
        if self.kind not in ARCHITECTURES or "quantization" in self.config:
            raise SystemExit(f"{path} is not an unquantized {' or '.join(ARCHITECTURES)}")
        self.weights = dict(tree_flatten(self.model.parameters()))
        self.names = gguf.get_tensor_name_map(ARCHITECTURES[self.kind], len(self.model.layers))

    def gguf_name(self, name: str) -> str:
        if ".switch_mlp." in name:
            parts = name.split(".")
            return f"blk.{parts[2]}.ffn_{parts[-2].removesuffix('_proj')}_exps.weight"
        name = name.removeprefix("model.") if self.kind == "gpt2" else name
        return self.names.get_name(name, try_suffixes=(".weight", ".bias"))


def describe(writer: gguf.GGUFWriter, source: Source) -> None:
    """What llama-quantize reads to choose each tensor's type."""
    args = source.model.args
    writer.add_block_count(len(source.model.layers))
    writer.add_vocab_size(args.vocab_size)
    if source.kind == "gpt2":
        writer.add_context_length(args.n_positions)
        writer.add_embedding_length(args.n_embd)
        writer.add_feed_forward_length(4 * args.n_embd)
        writer.add_head_count(args.n_head)
        writer.add_layer_norm_eps(args.layer_norm_epsilon)
        return
    writer.add_context_length(args.max_position_embeddings)
    writer.add_embedding_length(args.hidden_size)
    writer.add_feed_forward_length(args.intermediate_size)
    writer.add_head_count(args.num_attention_heads)
    writer.add_head_count_kv(args.num_key_value_heads)
    writer.add_layer_norm_rms_eps(args.rms_norm_eps)
    if source.kind == "granitemoe":
        writer.add_expert_count(args.num_local_experts)
        writer.add_expert_used_count(args.num_experts_per_tok)
        writer.add_logit_scale(args.logits_scaling)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(source: Source, path: Path) -> None:
    """Write float16 matrices and float32 vectors. A tied head is stored once, as the embedding."""
    writer = gguf.GGUFWriter(path, source.kind)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    describe(writer, source)
    for name, weight in source.weights.items():
        array = np.array(weight.astype(mx.float16 if weight.ndim > 1 else mx.float32))
        writer.add_tensor(source.gguf_name(name), array)
    finish(writer)


def write_imatrix(source: Source, tokens: np.ndarray, path: Path) -> None:
    """A tied embedding gets the head's statistics."""
    sums: dict[str, np.ndarray] = {}
    counts: dict[str, np.ndarray] = {}

    def gather(name: str, experts: int, call: Callable, x: mx.array, *args: Any, **kw: Any) -> Any:
        if x.dtype == mx.float32:
            groups = routed(x, args[0], experts)[0] if args else {0: x.reshape(-1, x.shape[-1])}
            for expert, rows in groups.items():
                total = sums.setdefault(name, np.zeros((experts, x.shape[-1]), np.float32))
                total[expert] += np.array(rows.square().sum(0))
                counts.setdefault(name, np.zeros((experts, 1), np.float32))[expert] += len(rows)
        return call(x, *args, **kw)

    for start in range(0, len(tokens), 8):
        network = source.checkpoint.network()
        network.route  # noqa: B018  (traced before the hooks are in)
        with intercept(
            (layer, functools.partial(gather, name, layer.shape[0] if layer.is_routed else 1))
            for name, layer in network.layers.items()
        ):
            network.forward(mx.array(tokens[start : start + 8]))
    writer = gguf.GGUFWriter(path, "")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["calibration"])
    writer.add_uint32("imatrix.chunk_count", len(tokens))
    writer.add_uint32("imatrix.chunk_size", tokens.shape[1])
    for name in sums:
        writer.add_tensor(source.gguf_name(f"{name}.weight") + ".in_sum2", sums[name])
        writer.add_tensor(source.gguf_name(f"{name}.weight") + ".counts", counts[name])
    finish(writer)


def read_gguf(source: Source, path: Path) -> int:
    """Replace the model's weights with the file's, and return the bytes they take there."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    weights = []
    for name in source.weights:
        tensor = tensors[source.gguf_name(name)]
        array = gguf.dequantize(tensor.data, tensor.tensor_type)
        weights.append((name, mx.array(array.astype(np.float16))))
    source.model.load_weights(weights)
    return sum(int(tensor.n_bytes) for tensor in tensors.values())


def excerpts(source: Source, args: argparse.Namespace) -> np.ndarray:
    """Windows from all over the calibration text."""
    ids = source.tokenizer.encode(args.calibration.read_text("utf-8"), add_special_tokens=False)
    length, count = args.sequence_length, args.num_samples
    if count * length > len(ids):
        raise SystemExit(f"{args.calibration} has {len(ids)} tokens; {count * length} are needed")
    starts = np.linspace(0, len(ids) - length, count, dtype=int)
    return np.array([ids[start : start + length] for start in starts], np.int32)


def cached(folder: Path, kind: str, key: Any, build: Callable[[Path], None]) -> Path:
    """The file for `key`, built if it is missing. An interrupted build is never reused."""
    path = folder / f"{kind}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial.gguf")
        build(partial)
        partial.rename(path)
    return path


def run(*command: object) -> None:
    if status := subprocess.run([str(word) for word in command], check=False).returncode:
        raise SystemExit(f"{command[0]} failed with status {status}")


def quantize(args: argparse.Namespace, scratch: Path) -> None:
    source = Source(args.model)
    cache = args.cache or scratch
    cache.mkdir(parents=True, exist_ok=True)
    f16 = cached(cache, "f16", args.model, lambda path: write_gguf(source, path))

    tokens = excerpts(source, args)
    key = (args.model, tokens.shape, tokens.tobytes())
    imatrix = cached(cache, "imatrix", key, lambda path: write_imatrix(source, tokens, path))

    options = ["--imatrix", imatrix]
    if args.embedding_type:
        options += ["--token-embedding-type", args.embedding_type]
    quantized = scratch / "quantized.gguf"
    run("llama-quantize", *options, f16, quantized, args.type, args.threads)

    size = read_gguf(source, quantized)
    save(args.mlx_path, source.folder, source.model, source.tokenizer, source.config)
    (args.mlx_path / "peer.json").write_text(json.dumps({"bytes": size}) + "\n")
    print(f"{8 * size / sum(w.size for w in source.weights.values()):.3f} bits per weight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="the source: a folder or a hub repository")
    add("--mlx-path", required=True, type=Path, help="where to write the checkpoint")
    add("--calibration", required=True, type=Path, help="a UTF-8 text")
    add("--type", default="Q4_K_M", help="one of llama-quantize's types")
    add("--embedding-type", help="a ggml type such as q4_0 (default: llama-quantize's choice)")
    add("--num-samples", type=int, default=64)
    add("--sequence-length", type=int, default=512)
    add("--threads", type=int, default=1)
    add("--cache", type=Path, help="keeps the float16 GGUF and importance matrix, by model name")
    args = parser.parse_args()
    if not args.calibration.is_file():
        parser.error(f"{args.calibration} is not a file")
    if not shutil.which("llama-quantize"):
        parser.error("llama-quantize is not on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        quantize(args, Path(scratch))


if __name__ == "__main__":
    main()
