"""Quantize a model from Python, then chat with it through stock mlx-lm.

python examples/convert_and_chat.py [MODEL [OUTPUT]]
"""

import argparse
import logging

import mlx_polar  # Before MLX, so that Linux gets a fast BLAS.

# isort: split
import mlx_lm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("output", nargs="?", default="smol-example")
args = parser.parse_args()

logging.basicConfig(format="%(message)s")
logging.getLogger("mlx_polar").setLevel(logging.INFO)

# Few, short samples make this quick. Leave both out for the best result.
report = mlx_polar.convert(args.model, args.output, bits=4, num_samples=16, sequence_length=128)
print(f"{report['bpw']:.2f} bits per weight, KL {report['kl']:.3f}")

model, tokenizer = mlx_lm.load(args.output)
question = [{"role": "user", "content": "Why is the sky blue?"}]
prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)
print(mlx_lm.generate(model, tokenizer, prompt, max_tokens=40))
