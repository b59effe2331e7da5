"""Quantize a model with llama.cpp, and expand the result into a float16 mlx-lm checkpoint.

One scorer can then judge every peer. The quantized size goes to `peer.json`. Needs the `gguf`
package, and `llama-imatrix` and `llama-quantize` on PATH. Supports GPT-2, and Llama models with
GPT-2's or SmolLM's kind of tokenizer and unscaled rotary embeddings.
"""

import argparse
import hashlib
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import hf_repo_to_path, load, save

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "gpt2": gguf.MODEL_ARCH.GPT2}
# llama.cpp's name for a sequence of Hugging Face pre-tokenizers.
PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}


class Source:
    """An mlx-lm model, and its tensors' names and layouts in a GGUF."""

    def __init__(self, path: str) -> None:
        self.model, self.tokenizer, self.config = load(path, lazy=True, return_config=True)
        self.folder = Path(path) if Path(path).exists() else hf_repo_to_path(path)
        self.kind = self.config["model_type"]
        if self.kind not in ARCHITECTURES or self.config.get("rope_scaling"):
            raise SystemExit(f"{path} is neither GPT-2 nor a Llama without rope_scaling")
        if "quantization" in self.config:
            raise SystemExit(f"{path} is already quantized")
        self.weights = dict(tree_flatten(self.model.parameters()))
        self.names = gguf.get_tensor_name_map(ARCHITECTURES[self.kind], len(self.model.layers))

    def gguf_name(self, name: str) -> str:
        name = name.removeprefix("model.") if self.kind == "gpt2" else name
        return self.names.get_name(name, try_suffixes=(".weight", ".bias"))

    def row_order(self, name: str) -> np.ndarray:
        """The source row at each GGUF row: llama.cpp keeps a head's rotary pairs adjacent."""
        rows = np.arange(len(self.weights[name]))
        if ".q_proj." not in name and ".k_proj." not in name:
            return rows
        half = self.model.layers[0].self_attn.head_dim // 2
        return rows.reshape(-1, 2, half).swapaxes(1, 2).ravel()


def describe_shape(writer: gguf.GGUFWriter, source: Source) -> None:
    args = source.model.args
    writer.add_block_count(len(source.model.layers))
    if source.kind == "gpt2":
        writer.add_context_length(args.n_positions)
        writer.add_embedding_length(args.n_embd)
        writer.add_feed_forward_length(4 * args.n_embd)
        writer.add_head_count(args.n_head)
        writer.add_layer_norm_eps(args.layer_norm_epsilon)
        return
    head_dim = source.model.layers[0].self_attn.head_dim
    writer.add_context_length(args.max_position_embeddings)
    writer.add_embedding_length(args.hidden_size)
    writer.add_feed_forward_length(args.intermediate_size)
    writer.add_head_count(args.num_attention_heads)
    writer.add_head_count_kv(args.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(args.rope_theta)
    writer.add_layer_norm_rms_eps(args.rms_norm_eps)


def describe_tokenizer(writer: gguf.GGUFWriter, source: Source) -> None:
    tokenizer = source.tokenizer
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    splitter = spec["pre_tokenizer"] or {"type": "no pre-tokenizer"}
    steps = tuple(step["type"] for step in splitter.get("pretokenizers", [splitter]))
    if steps not in PRE_TOKENIZERS:
        raise SystemExit(f"unsupported tokenizer: {', '.join(steps)}")
    ids = range(source.config["vocab_size"])
    pieces = {index: piece for piece, index in tokenizer.get_vocab().items()}
    special = {token["id"] for token in spec["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[steps])
    writer.add_token_list([pieces.get(i, f"[PAD{i}]") for i in ids])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in ids]
    )
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)


def write_gguf(source: Source, path: Path) -> None:
    """Write float16 matrices and float32 vectors. A tied head is stored once, as the embedding."""
    writer = gguf.GGUFWriter(path, source.kind)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    describe_shape(writer, source)
    describe_tokenizer(writer, source)
    for name, weight in source.weights.items():
        array = np.array(weight.astype(mx.float16 if weight.ndim > 1 else mx.float32))
        writer.add_tensor(source.gguf_name(name), array[source.row_order(name)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_gguf(source: Source, path: Path) -> int:
    """Replace the model's weights with the file's, and return the bytes they take there."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    weights = []
    for name in source.weights:
        tensor = tensors[source.gguf_name(name)]
        array = gguf.dequantize(tensor.data, tensor.tensor_type)[source.row_order(name).argsort()]
        weights.append((name, mx.array(array.astype(np.float16))))
    source.model.load_weights(weights)
    return sum(int(tensor.n_bytes) for tensor in tensors.values())


def excerpts(source: Source, args: argparse.Namespace) -> str:
    """Windows from all over the calibration text, as llama-imatrix reads only a file's start."""
    ids = source.tokenizer.encode(args.calibration.read_text("utf-8"), add_special_tokens=False)
    # One spare window makes up for tokens that merge at the joins.
    length, count = args.sequence_length, args.num_samples + 1
    if count * length > len(ids):
        raise SystemExit(f"{args.calibration} has {len(ids)} tokens; {count * length} are needed")
    starts = np.linspace(0, len(ids) - length, count, dtype=int)
    return "".join(source.tokenizer.decode(ids[start : start + length]) for start in starts)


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

    text = excerpts(source, args)
    text_file = scratch / "calibration.txt"
    text_file.write_text(text, "utf-8")
    measure = ["llama-imatrix", "-m", f16, "-f", text_file, "--process-output", "-t", args.threads]
    measure += ["-c", args.sequence_length, "--chunks", args.num_samples]
    key = (args.model, args.sequence_length, text)
    imatrix = cached(cache, "imatrix", key, lambda path: run(*measure, "-o", path))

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
    for program in ("llama-imatrix", "llama-quantize"):
        if not shutil.which(program):
            parser.error(f"{program} is not on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        quantize(args, Path(scratch))


if __name__ == "__main__":
    main()
