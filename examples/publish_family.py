"""From a dry run to three sizes of one model, each with a card fit to publish.

python examples/publish_family.py [MODEL [OUTPUT]]
"""

import argparse
import logging
from pathlib import Path

import mlx_polar

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("output", nargs="?", default="smol-family", type=Path)
args = parser.parse_args()

logging.basicConfig(format="%(message)s")
logging.getLogger("mlx_polar").setLevel(logging.INFO)

# Few, short samples make this quick. Leave them out for the best result.
quick = {"num_samples": 16, "sequence_length": 128}

# The dry run samples text and measures each layer. The conversions find both in the cache.
preview = mlx_polar.convert(args.model, args.output / "unused", dry_run=True, **quick)
for size in preview["sizes"]:
    if size["bpw"] in (3.5, 4.5, 5.5):
        folder = args.output / f"{Path(args.model).name}-{size['bpw']}bpw"
        # Add upload_repo=f"you/{folder.name}" to publish it.
        report = mlx_polar.convert(args.model, folder, target_bpw=size["bpw"], **quick)
        print(
            f"{folder}: KL {report['kl']:.3f}, predicted {size['kl']:.3f}. "
            f"It fits a Mac with {size['mac_gb']} GB, and its card is {folder / 'README.md'}."
        )
