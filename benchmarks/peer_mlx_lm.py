"""Quantize a model with one of mlx-lm's own methods, calibrated on a local text.

The algorithms are imported from `mlx_lm.quant`, whose commands download their calibration data
and are too slow on a CPU. The result is a stock bfloat16 checkpoint.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import mlx_polar  # noqa: F401  (loads a fast BLAS, which has to precede MLX)

# isort: split
import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Adam
from mlx_lm.quant import awq, dwq, dynamic_quant, gptq
from mlx_lm.utils import hf_repo_to_path, load, load_tokenizer, quantize_model, save

Quantized = tuple[nn.Module, dict[str, Any]]

SEED = 123
ON_CPU = mx.default_device() == mx.cpu
COMPUTE_DTYPE = mx.float32 if ON_CPU else mx.bfloat16


def route_quantized_matmul_to_blas() -> None:
    """Replace the CPU's scalar kernel with a dense product that has the same gradients."""
    # Holding the packed array keeps its id from being reused.
    unpacked: dict[int, tuple[mx.array, mx.array]] = {}

    def matmul(
        x: mx.array,
        w: mx.array,
        scales: mx.array,
        biases: mx.array,
        transpose: bool = True,
        **layout: Any,
    ) -> mx.array:
        if id(w) not in unpacked:
            unit = mx.ones(scales.shape)
            unpacked[id(w)] = w, mx.dequantize(w, unit, 0 * unit, **layout).astype(mx.uint8)
        codes = mx.unflatten(unpacked[id(w)][1], -1, (scales.shape[-1], -1))
        weight = mx.flatten(mx.expand_dims(scales, -1) * codes + mx.expand_dims(biases, -1), -2)
        return x @ (weight.T if transpose else weight)

    mx.quantized_matmul = matmul


def load_as(path: str, dtype: mx.Dtype) -> Quantized:
    model, _, config = load(path, return_config=True)
    model.set_dtype(dtype)
    mx.eval(model.parameters())
    return model, config


def samples(args: argparse.Namespace, extra: int = 0) -> mx.array:
    """Disjoint windows of the calibration text, drawn at random as mlx-lm draws its own."""
    ids = load_tokenizer(args.model).encode(args.calibration.read_text("utf-8"))
    length, wanted = args.sequence_length, args.num_samples + extra
    if wanted * length > len(ids):
        raise SystemExit(f"{args.calibration} has {len(ids)} tokens; {wanted * length} are needed")
    order = mx.random.permutation(len(ids) // length, key=mx.random.key(SEED))
    return mx.array([ids[i * length : (i + 1) * length] for i in order[:wanted].tolist()])


def run_rtn(args: argparse.Namespace) -> Quantized:
    return quantize_model(*load_as(args.model, mx.bfloat16), args.group_size, args.bits)


def run_awq(args: argparse.Namespace) -> Quantized:
    model, config = load_as(args.model, COMPUTE_DTYPE)
    wiring = awq.AWQ_MODEL_CONFIGS.get(config["model_type"])
    if wiring is None:
        raise SystemExit(f"mlx-lm's AWQ does not support {config['model_type']} models")
    awq.awq_quantize(model, samples(args), wiring, group_size=args.group_size, bits=args.bits)
    return model, awq.update_config(model, config)


def run_gptq(args: argparse.Namespace) -> Quantized:
    if args.bits not in (2, 4, 8):
        raise SystemExit("mlx-lm's GPTQ supports only 2, 4 and 8 bits")
    model, config = load_as(args.model, COMPUTE_DTYPE)
    model, layout = gptq.gptq_quantize(
        model, samples(args), args.bits, args.group_size, fallback_bits=6, fallback_group_size=64
    )
    return model, config | {"quantization": layout}


def run_dwq(args: argparse.Namespace) -> Quantized:
    teacher, _ = load_as(args.model, COMPUTE_DTYPE)
    student, config = load_as(args.start, COMPUTE_DTYPE) if args.start else run_rtn(args)
    if "quantization" not in config:
        raise SystemExit(f"{args.start} is not a quantized checkpoint")
    student.set_dtype(COMPUTE_DTYPE)
    *train, held_out = [(ids, 0) for ids in samples(args, extra=1).tolist()]
    dwq.dwq_quantize(
        student,
        target_fn=lambda tokens, step, split: teacher(tokens),
        opt=Adam(learning_rate=args.learning_rate, bias_correction=True),
        train_data=train,
        valid_data=[held_out],
        batch_size=1,
        max_seq_length=args.sequence_length,
        seed=SEED,
        dtype=COMPUTE_DTYPE,
    )
    return student, config


def run_dynamic(args: argparse.Namespace) -> Quantized:
    high = {"bits": args.high_bits or args.bits + 1, "group_size": args.group_size}
    widths = (args.bits, args.group_size, high["bits"], args.group_size)
    model, config = load_as(args.model, COMPUTE_DTYPE)
    if args.sensitivities and args.sensitivities.exists():
        scores = json.loads(args.sensitivities.read_text())
    else:
        scores = dynamic_quant.estimate_sensitivities(model, samples(args), *widths, batch_size=1)
        if args.sensitivities:
            args.sensitivities.write_text(json.dumps(scores))
    scores = dict(scores)
    # The search counts the scales' bytes, so it must see them as they will be stored.
    model.set_dtype(mx.bfloat16)
    cut = dynamic_quant.estimate_threshold(model, scores, args.target_bpw, *widths)
    return quantize_model(
        model,
        config,
        args.group_size,
        args.bits,
        quant_predicate=lambda path, _: high if scores[path] > cut else True,
    )


METHODS = {"rtn": run_rtn, "awq": run_awq, "gptq": run_gptq, "dwq": run_dwq, "dynamic": run_dynamic}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("method", choices=METHODS)
    add("--model", required=True, help="the source: a folder or a hub repository")
    add("--mlx-path", required=True, type=Path, help="where to write the checkpoint")
    add("--calibration", type=Path, help="a UTF-8 text; rtn needs none")
    add("--bits", type=int, default=4)
    add("--group-size", type=int, default=64)
    add("--num-samples", type=int, default=32)
    add("--sequence-length", type=int, default=512)
    add("--start", help="dwq: a quantized checkpoint to train, instead of rtn's")
    add("--learning-rate", type=float, default=1e-6, help="dwq: Adam's step size")
    add("--target-bpw", type=float, default=5.0, help="dynamic: bits per weight to aim for")
    add("--high-bits", type=int, help="dynamic: bits of sensitive layers (default: bits + 1)")
    add("--sensitivities", type=Path, help="dynamic: a JSON file, read if present, else written")
    args = parser.parse_args()
    if args.method != "rtn" and not (args.calibration and args.calibration.is_file()):
        parser.error(f"{args.method} needs a text file as --calibration")

    if ON_CPU:
        route_quantized_matmul_to_blas()
    model, config = METHODS[args.method](args)
    model.set_dtype(mx.bfloat16)
    # Given a repository's name, `save` would need the network for its model card.
    folder = args.model if Path(args.model).exists() else hf_repo_to_path(args.model)
    save(args.mlx_path, folder, model, load_tokenizer(args.model), config)


if __name__ == "__main__":
    main()
