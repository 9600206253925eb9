"""The `dpgrad` command. Only `demo`, and `report` on a checkpoint, import torch."""

import argparse
import codecs
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import dpgrad
from dpgrad import demo
from dpgrad._base.archives import MAX_PICKLE_BYTES, check_archive
from dpgrad.accountants import Ledger, create_accountant, get_batch_size, get_noise_multiplier, get_steps
from dpgrad.accountants.calibration import count_steps
from dpgrad.accountants.checks import check_count, check_rate
from dpgrad.accountants.registry import ACCOUNTANTS
from dpgrad.errors import DpgradError, InvalidArgumentError, PrivacyWarning
from dpgrad.report import PrivacyReport, delta_warning
from dpgrad.report.text import as_json, round_up

_SPELLED = {"ε": "epsilon", "δ": "delta", "σ": "sigma", "μ": "mu", "∞": "infinity", "é": "e"}
_FLAGS = {
    "noise_multiplier": "--noise-multiplier",
    "sample_rate": "--sample-rate",
    "dataset_size": "--dataset-size",
    "target_epsilon": "--epsilon",
    "target_delta": "--delta",
}
_GROUPED = re.compile(r"\+?(?!0+\D)\d{1,3}([.,'’\s]\d{2,3})*[.,'’\s]\d{3}")  # 14.000, 1,000,000, 1,00,000, 14 000


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status: 0, or 2 after one line on what was wrong."""
    _spell_out_where_needed()
    args = _parser().parse_args(argv)
    try:
        args.run(args)
        sys.stdout.flush()
    except DpgradError as error:
        message = " ".join(str(error).split())
        if args.command in ("epsilon", "calibrate"):
            for name, flag in _FLAGS.items():
                message = message.replace(name, flag)
        print(f"dpgrad {args.command}: error: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has left; keep Python's last flush from failing too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See '{self.prog} --help'.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dpgrad", description=dpgrad.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"dpgrad {dpgrad.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str, more: str = "") -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {more}"
        added = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    demo.add_arguments(command("demo", demo.run, "train a small network privately on Fashion-MNIST"))

    _add_run_arguments(command("epsilon", _epsilon, "compute the ε of a planned run"), needs_noise=True)

    calibrate = command(
        "calibrate",
        _calibrate,
        "find the noise, steps or batch size for a target ε",
        "Leave out the one to solve for: --noise-multiplier, --steps or --batch-size.",
    )
    calibrate.add_argument("--epsilon", "--target-epsilon", type=float, required=True, help="the ε to stay within")
    _add_run_arguments(calibrate, needs_noise=False)

    report = command("report", _report, "print the privacy report of a saved ledger or checkpoint")
    report.add_argument("file", type=Path, metavar="FILE", help="a ledger's JSON file, or a checkpoint")
    report.add_argument("--delta", type=float, help="default: 1e-5, or the first power of ten below 1 / dataset size")
    form = report.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--markdown", action="store_true", help="print Markdown")
    report.add_argument("--plot", type=Path, metavar="IMAGE", help="also save the plots, as .png, .svg or .pdf")
    return parser


def _add_run_arguments(parser: argparse.ArgumentParser, *, needs_noise: bool) -> None:
    parser.add_argument("--delta", "--target-delta", type=float, required=True, help="well below 1 / dataset size")
    parser.add_argument(
        "--noise-multiplier", type=float, required=needs_noise, metavar="SIGMA", help="noise / clipping norm"
    )
    parser.add_argument("--dataset-size", type=_count, metavar="N", help="rows in the training set")
    sampling = parser.add_mutually_exclusive_group()
    sampling.add_argument("--batch-size", type=_count, metavar="B", help="expected rows in a Poisson-sampled batch")
    sampling.add_argument("--sample-rate", type=float, metavar="Q", help="each row's chance to be in a batch")
    length = parser.add_mutually_exclusive_group(required=needs_noise)
    length.add_argument("--steps", type=_count, help="optimizer steps")
    length.add_argument("--epochs", type=_epochs, help="passes over the data, each of ceil(N / B) steps")
    parser.add_argument("--accountant", choices=ACCOUNTANTS, default="pld", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _refuse_separators(text: str) -> None:
    """Refuse a number such as 14.000, which is fourteen to some readers and fourteen thousand to others."""
    text = text.strip()
    if not _GROUPED.fullmatch(text):
        return
    remedy = "Write " + re.sub(r"\D", "", text)
    if re.fullmatch(r"\d+\.\d+", text):
        decimal = text.rstrip("0").rstrip(".") if text.endswith("0") else f"{text}0"
        remedy += f", or {decimal} if that is a decimal point"
    raise argparse.ArgumentTypeError(f"{text!r} seems to have a thousands separator. {remedy}")


def _epochs(text: str) -> float:
    _refuse_separators(text)
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, such as 60 or 2.5") from None


def _count(text: str) -> int:
    _refuse_separators(text)
    try:
        return check_count("", float(text))  # float, so that 1e6 works
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**53, such as 60000") from None


def _sample_rate(args: argparse.Namespace) -> float:
    if args.sample_rate is not None:
        return check_rate(args.sample_rate)
    if args.batch_size is None or args.dataset_size is None:
        raise InvalidArgumentError("Give --sample-rate, or both --dataset-size and --batch-size.")
    if not 1 <= args.batch_size <= args.dataset_size:
        raise InvalidArgumentError(
            f"--batch-size must be from 1 to --dataset-size ({args.dataset_size}), not {args.batch_size}."
        )
    return args.batch_size / args.dataset_size


def _epsilon(args: argparse.Namespace) -> None:
    _print_run(args, {})


def _calibrate(args: argparse.Namespace) -> None:
    target = {"target_epsilon": args.epsilon, "target_delta": args.delta, "accountant": args.accountant}
    length = {"steps": args.steps, "epochs": args.epochs}
    given = {
        "noise_multiplier": args.noise_multiplier is not None,
        "steps": args.steps is not None or args.epochs is not None,
        "batch_size": args.batch_size is not None or args.sample_rate is not None,
    }
    missing = [name for name, present in given.items() if not present]
    if len(missing) != 1:
        raise InvalidArgumentError(
            "Give exactly two of --noise-multiplier, --steps (or --epochs) and --batch-size (or --sample-rate). "
            "The third is solved for."
        )
    if missing == ["noise_multiplier"]:
        sigma = get_noise_multiplier(**target, **length, sample_rate=_sample_rate(args))
        args.noise_multiplier = sigma if args.json else float(round_up(sigma, 5))
    elif missing == ["steps"]:
        args.steps = get_steps(**target, noise_multiplier=args.noise_multiplier, sample_rate=_sample_rate(args))
    elif args.dataset_size is None:
        raise InvalidArgumentError("Solving for the batch size needs --dataset-size.")
    else:
        args.batch_size = get_batch_size(
            **target, **length, noise_multiplier=args.noise_multiplier, dataset_size=args.dataset_size
        )
    if not args.json:
        print(f"{missing[0].replace('_', ' ')} = {getattr(args, missing[0])}")
    _print_run(args, {"target_epsilon": args.epsilon, "solved_for": missing[0]})


def _print_run(args: argparse.Namespace, extra: dict[str, Any]) -> None:
    rate = _sample_rate(args)
    steps = count_steps(args.steps, args.epochs, rate)
    accountant = create_accountant(args.accountant)
    accountant.step(noise_multiplier=args.noise_multiplier, sample_rate=rate, steps=steps)
    epsilon = accountant.get_epsilon(args.delta)
    if warning := delta_warning(args.delta, args.dataset_size):
        print(f"dpgrad {args.command}: warning: {warning}", file=sys.stderr)
    if args.json:
        run = {"noise_multiplier": args.noise_multiplier, "sample_rate": rate, "steps": steps}
        sizes = {"dataset_size": args.dataset_size, "batch_size": args.batch_size}
        print(
            as_json(
                {"epsilon": epsilon, "delta": args.delta, **run, **sizes, "accountant": accountant.mechanism, **extra}
            )
        )
    else:
        print(
            f"ε = {round_up(epsilon)} at δ = {round_up(args.delta, 6)} (σ = {args.noise_multiplier:g}, Poisson "
            f"sampling at q = {rate:g}, steps = {steps:,}, {accountant.mechanism.upper()} accountant)"
        )


def _report(args: argparse.Namespace) -> None:
    ledger = _read_ledger(args.file)
    delta = args.delta
    if delta is None:
        rows = max((setting.dataset_size or 0 for setting in ledger._settings.values()), default=0)
        delta = float(f"1e-{max(5, len(str(rows)))}")
    with warnings.catch_warnings(action="ignore", category=PrivacyWarning):  # the report itself says it
        report = PrivacyReport.from_ledger(ledger, delta)
    if args.plot:
        figure = report.plot()
        try:
            figure.savefig(args.plot, dpi=150)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(
                f"Cannot save the plots ({error}). Name a .png, .svg or .pdf file in a writable folder."
            ) from error
    print(report.to_json() if args.json else report.to_markdown().rstrip() if args.markdown else report)


def _read_ledger(path: Path) -> Ledger:
    """Read a ledger's JSON, or the ledger in a file that `torch.save` wrote. The contents tell which, not the name."""
    opening = b""
    if os.path.isfile(path) and os.access(path, os.R_OK):  # a pipe can be read only once
        with path.open("rb") as file:
            opening = file.read(2)
    if opening not in (b"PK", b"\x80\x02"):
        return Ledger.load(path)
    if opening == b"PK":
        with path.open("rb") as file:
            check_archive(file, path, limit_pickle=True)
    elif path.stat().st_size > MAX_PICKLE_BYTES:
        raise InvalidArgumentError(
            f"{path} is too large: the limit for a pickle, or a checkpoint in torch's old format, is "
            f"{MAX_PICKLE_BYTES >> 20} MiB. Save it again with torch.save's defaults."
        )

    import torch

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=opening == b"PK")
    except Exception as error:  # torch raises many unrelated types for a damaged file
        raise InvalidArgumentError(
            f"{path} is truncated, or is not a checkpoint that loads without running code ({type(error).__name__}). "
            "Pass a dpgrad checkpoint or a ledger's JSON file."
        ) from error
    expected = None
    if isinstance(saved, dict):  # the second key is where Opacus's checkpoints keep their history
        expected = saved["run"].get("ledger_checksum") if isinstance(saved.get("run"), dict) else None
        saved = saved.get("ledger", saved.get("privacy_accountant_state_dict", saved))
    if not isinstance(saved, dict) or not any(key in saved for key in ("accountant", "mechanism")):
        raise InvalidArgumentError(f"{path} holds no ledger. Pass a file that engine.save_checkpoint wrote.")
    try:
        return Ledger.from_state_dict(saved if expected is None else saved | {"checksum": expected})
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None


def _spell_out_where_needed() -> None:
    """Write "epsilon" for "ε" to a stream whose encoding lacks it, as a redirected one on Windows does."""

    def spell(error: UnicodeError) -> tuple[str, int]:
        assert isinstance(error, UnicodeEncodeError)
        return "".join(_SPELLED.get(letter, "?") for letter in error.object[error.start : error.end]), error.end

    codecs.register_error("dpgrad-spell", spell)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="dpgrad-spell")
