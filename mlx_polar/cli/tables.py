"""Each command's result, for people."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from ..progress import duration, gigabytes


def convert(report: dict, settings: dict) -> str:
    size = f"{gigabytes(report['size_bytes'])}, {report['bpw']:.3f} bits per weight"
    if settings.get("dry_run"):
        return _dry_run(report, size)
    if report["path"] is None:
        return "This rank is done. Rank 0 writes the checkpoint."
    lines = [f"Wrote {report['path']}: {size}."]
    if report["kl"] is not None:
        lines.append(
            f"On {report['tokens']:,} held-back tokens: KL {report['kl']:.4f} ± "
            f"{report['kl_error']:.4f} nats a token, top-1 agreement {report['top1']:.1%}. Plain "
            f"rounding to the same layout has KL {report['rtn_kl']:.4f} ± "
            f"{report['rtn_kl_error']:.4f}."
        )
    if report["image_kl"] is not None:
        lines.append(
            f"On held-back images: KL {report['image_kl']:.4f} ± {report['image_kl_error']:.4f}, "
            f"and plain rounding's {report['image_rtn_kl']:.4f} ± "
            f"{report['image_rtn_kl_error']:.4f}."
        )
    return "\n".join(lines)


def _dry_run(report: dict, size: str) -> str:
    kinds: dict[str, list[dict]] = {}
    for path, layout in report["layers"].items():
        kinds.setdefault(re.sub(r".*\.\d+\.", "", path), []).append(layout)

    def tally(layouts: list[dict], key: str) -> str:
        counts = sorted(Counter(layout[key] for layout in layouts).items())
        return ", ".join(
            f"{value} (x{count})" if counts[1:] else str(value) for value, count in counts
        )

    plan = [(kind, len(v), tally(v, "bits"), tally(v, "group_size")) for kind, v in kinds.items()]
    sizes = [
        (row["bpw"], gigabytes(row["size_bytes"]), f"{row['kl']:.3g}")
        + (f"{row['mac_gb']} GB" if row["mac_gb"] else "none",)
        for row in report["sizes"]
    ]
    kl = (
        ""
        if report["predicted_kl"] is None
        else f", with a predicted KL of {report['predicted_kl']:.3g}"
    )
    sections = [table(("--target-bpw", "Size", "Predicted KL", "Smallest Mac"), sizes)] * bool(
        sizes
    )
    sections.append(table(("Kind of layer", "Count", "Bits", "Group"), plan))
    return "\n\n".join([*sections, f"This plan takes {size}{kl}."])


def evaluate(rows: list[dict], settings: dict) -> str:
    header = ["Model", "Size", "bpw", "Perplexity"]
    cells = [
        [r["model"], gigabytes(r["size_bytes"]), f"{r['bpw']:.3f}"]
        + [f"{r['ppl']:.3f} ± {r['ppl_error']:.3f}"]
        for r in rows
    ]
    first = rows[0]
    if first["reference"]:
        header += ["KL", "KL p99", "Top-1"]
        for line, r in zip(cells, rows, strict=True):
            line += [
                f"{r['kl']:.4f} ± {r['kl_error']:.4f}",
                f"{r['kl_p99']:.3f}",
                f"{r['top1']:.1%}",
            ]
    parts = f"{first['windows']:,} descriptions"
    if first["stride"]:
        parts = f"{first['windows']:,} windows of {first['sequence_length']:,}"
        parts += f", stride {first['stride']:,}"
    return (
        f"{table(header, cells)}\n\n{first['text']}: {first['tokens']:,} tokens in {parts}. "
        "± is one standard error."
        + (f" KL is from {first['reference']}, in nats a token." if first["reference"] else "")
    )


def drift(report: dict, settings: dict) -> str:
    header = ("Block", "Drift KL", "Relative error", "KS", "KS p", "Variance")
    sections = []
    for model in report["models"]:
        blocks = enumerate(model["blocks"], 1)
        rows = [(number, *(f"{value:.3g}" for value in block.values())) for number, block in blocks]
        sections.append(f"{model['model']}\n{table(header, rows)}")
    header = ("Model", "Perplexity", "Drift KL", "Relative error", "Not normal", "Variance growth")
    totals = [
        (m["model"], f"{m['ppl']:.3f}", f"{m['total_drift_kl']:.4g}")
        + (f"{m['total_relative_error']:.3g}", f"{m['not_normal']:.0%}")
        + (f"{m['variance_growth']:.3g}x",)
        for m in report["models"]
    ]
    sections.append(f"Totals\n{table(header, totals)}")
    closing = (
        f"{report['text']}: {report['tokens']:,} tokens in windows of "
        f"{report['sequence_length']:,}, against {report['reference']}."
    )
    if report["correlation"] is not None:
        closing += (
            f"\nTotal drift KL and log-perplexity correlate at r = {report['correlation']:.4f}."
        )
    return "\n\n".join([*sections, closing])


def benchmark(rows: list[dict], settings: dict) -> str:
    def spread(row: dict, key: str) -> str:
        return f"{row[key]:.3g} ({row[f'{key}_min']:.3g} to {row[f'{key}_max']:.3g})"

    timings = {
        "Load, s": "load_seconds",
        "First token, s": "first_token_seconds",
        "Prompt, tokens/s": "prompt_tps",
        "Decode, tokens/s": "decode_tps",
    }
    cells = [
        (row["model"] + (f" ({row['mode']})" if row["mode"] else ""),)
        + tuple(spread(row, key) for key in timings.values())
        + (gigabytes(row["peak_bytes"]), "yes" if row["fits_16gb_mac"] else "no")
        for row in rows
    ]
    first = rows[0]
    return (
        f"{table(('Model', *timings, 'Peak', 'Fits 16 GB'), cells)}\n\n{first['chip']}: median "
        f"(range) of {first['repeats']} runs, with {first['prompt_tokens']} tokens of prompt and "
        f"{first['generation_tokens']} generated. "
        f"The fit is for a Mac and {first['context']:,} tokens."
    )


def parity(report: dict, settings: dict) -> str:
    rows = [
        (c["check"], c["against"], f"{c['difference']:.1e}", f"{c['tolerance']:.1e}")
        + ("ok" if c["passed"] else "MISMATCH",)
        for c in report["checks"]
    ]
    alone = "" if report["gpu"] else " There is no GPU, so this checks the CPU against float64."
    header = ("Check", "Against", "Difference", "Tolerance", "")
    speeds = [
        (f"{r['format']}, {r['bits']} bits", "yes" if r["kernel"] else "no")
        + (f"{r['weights'] / r['seconds'] / 1e9:.3g}", f"{r['speed']:.2f}x")
        for r in report["decoding"]
    ]
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    forecast, room = report["forecast"], gigabytes(report["memory_bytes"])
    sections = [
        f"Device: {report['device']}, which may use {room}.{alone}\n{report['system']}, {versions}",
        table(header, rows),
        table(("Decoding", "Kernel", "Billion weights/s", "Against stock"), speeds),
        f"A 9B model should convert in about {duration(forecast['seconds'])}, with "
        f"{gigabytes(forecast['memory'])} of memory and {gigabytes(forecast['disk'])} of disk.",
        "Passed." if report["passed"] else "FAILED.",
    ]
    return "\n\n".join(sections)


def table(header: Sequence[str], rows: Iterable[Sequence]) -> str:
    """The first column is set left, the others right."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    cells = ([a.ljust(widths[0]), *map(str.rjust, b, widths[1:], strict=True)] for a, *b in lines)
    return "\n".join("  ".join(line).rstrip() for line in cells)
