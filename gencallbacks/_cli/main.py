"""Parses the command line. Each command imports what it needs, so that the light ones start at once."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version

from gencallbacks._errors import SetupError
from gencallbacks._terminal import printable


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. Bad input exits with status 2, a failure of the system with 1, and Ctrl-C with 130."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if hasattr(sys.stdout, "reconfigure"):
        # A name that the locale cannot spell is printed with escapes, as it is on standard error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if argv[:1] == ["run"]:
            from gencallbacks._cli.run import run

            run(argv[1:])
        else:
            _dispatch(_parser().parse_args(argv))
    except SetupError as refusal:
        if "--traceback" in argv:
            traceback.print_exc()
        print(f"gencallbacks: error: {printable(str(refusal))}", file=sys.stderr)
        raise SystemExit(2) from None
    except OSError as error:
        print(f"gencallbacks: error: {printable(str(error))}. Finished runs are kept.", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("gencallbacks: interrupted. The same command goes on from the finished runs.", file=sys.stderr)
        raise SystemExit(130) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gencallbacks", description="Measure generalization in deep learning.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=version("gencallbacks"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="a whole study on scikit-learn's digits, with no download")
    demo.add_argument("--out", help="the study's folder (default: generalization/<fingerprint>)")

    toy = commands.add_parser("toy", help="the threshold learner: estimates beside the closed forms")
    toy.add_argument("--n", type=int, default=10, help="the size of the training set (default: 10)")
    toy.add_argument("--a", type=float, default=0.6, help="the true threshold (default: 0.6)")
    toy.add_argument("--json", action="store_true", help="print JSON")

    commands.add_parser("run", help="train and measure what a config describes")

    report = commands.add_parser("report", help="analyse a stored study again, and rewrite its report")
    report.add_argument("out", metavar="DIR", help="the study's folder")
    report.add_argument("--eta", type=_numbers, help="a contraction to assume: 0.9, or one per layer: 0.9,0.8,0.95")
    report.add_argument("--K", type=float, help="the loss's Lipschitz constant in the weights, if you know it")
    report.add_argument("--R", type=float, help="the diameter of the weight space, if you know it")
    report.add_argument("--vc-dimension", type=int, help="a classifier's VC dimension, if you know it")
    report.add_argument("--metric", help="the metric to judge by, such as auroc, f1 or mae")
    report.add_argument("--figures", action="store_true", help="save each chart as PNG and PDF in DIR/figures")
    report.add_argument("--details", action="store_true", help="also print the layers and all other bounds")
    report.add_argument("--wandb", action="store_true", help="log the report to a new W&B run")
    report.add_argument("--workspace", action="store_true", help="as --wandb, and save a layout for its project")
    report.add_argument(
        "--share-examples", action="store_true", help="also give W&B single examples: their pictures, labels and paths"
    )

    compare = commands.add_parser("compare", help="rank studies, and name the settings that differ")
    compare.add_argument("studies", metavar="DIR", nargs="+", help="the studies' folders")
    compare.add_argument("--out", default="compare.html", help="the page to write (default: compare.html)")
    compare.add_argument("--json", action="store_true", help="print the ranking as JSON")
    compare.add_argument("--metric", help="the metric to rank by (default: that of the studies)")

    figure = commands.add_parser("figure", help="draw the gap, bounds and information of several studies for a paper")
    figure.add_argument("studies", metavar="DIR", nargs="+", help="the studies' folders, or that of a sweep")
    figure.add_argument("--x", help="the axis: H, n or a setting (default: the first in which they differ)")
    figure.add_argument("--bounds", help="their keys, with commas between them (default: contraction,no_contraction)")
    figure.add_argument("--out", default="figure", help="the folder to write to (default: figure)")
    return parser


def _numbers(text: str) -> float | list[float]:
    try:
        values = [float(part) for part in text.strip("[] ").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or numbers with commas between them") from None
    return values if len(values) > 1 else values[0]


def _dispatch(arguments: argparse.Namespace) -> None:
    """Run any command but `run`, which has a parser of its own."""
    if arguments.command == "demo":
        from gencallbacks._cli.demo import demo

        demo(arguments.out)
    elif arguments.command == "toy":
        from gencallbacks._cli.toy import toy

        toy(arguments.n, arguments.a, arguments.json)
    elif arguments.command == "figure":
        from gencallbacks._cli.figure import figure

        figure(arguments)
    else:
        from gencallbacks._cli.stored import compare_studies, report

        {"report": report, "compare": compare_studies}[arguments.command](arguments)
