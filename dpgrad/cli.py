"""The `dpgrad` command. Only `demo`, and `report` on a checkpoint, import torch."""

import argparse
import codecs
import io
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import dpgrad
from dpgrad import demo
from dpgrad._base.archives import MAX_PICKLE_BYTES, check_archive
from dpgrad.accountants import Ledger, create_accountant, get_batch_size, get_noise_multiplier, get_steps
from dpgrad.accountants.calibration import count_steps
from dpgrad.accountants.checks import check_count, check_rate
from dpgrad.accountants.ledger import description_of
from dpgrad.accountants.registry import ACCOUNTANTS
from dpgrad.errors import DpgradError, InvalidArgumentError, PrivacyWarning
from dpgrad.report import PrivacyReport, delta_warning
from dpgrad.report.text import as_json, round_up

_SPELLED = {"ε": "epsilon", "δ": "delta", "σ": "sigma", "μ": "mu", "∞": "infinity", "é": "e"}
# Errors name the Python arguments, and the user of a command needs its flags.
_FLAGS = {
    "noise_multiplier": "--noise-multiplier",
    "sample_rate": "--sample-rate",
    "dataset_size": "--dataset-size",
    "target_epsilon": "--epsilon",
    "target_delta": "--delta",
}
# Numbers such as 14.000, 1,000,000, 1,00,000 and 14 000.
_WITH_SEPARATORS = re.compile(r"\+?(?!0+\D)\d{1,3}([.,'’\s]\d{2,3})*[.,'’\s]\d{3}")
# The first bytes of what torch.save writes: a zip archive, or in its old format a pickle.
_ZIP_START = b"PK"
_PICKLE_START = b"\x80\x02"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status: 0, or 2 after one line on what was wrong."""
    _spell_out_where_needed()
    args = _parser().parse_args(argv)
    try:
        args.run(args)
        sys.stdout.flush()
    except DpgradError as error:
        print(f"dpgrad {args.command}: error: {_one_line(error, args.command)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130  # as a shell reports SIGINT
    except BrokenPipeError:
        # The reader, such as `head`, has left. Keep Python's last flush from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # as a shell reports SIGPIPE
    return 0


def _one_line(error: DpgradError, command: str) -> str:
    message = " ".join(str(error).split())
    if command in ("epsilon", "calibrate"):
        for name, flag in _FLAGS.items():
            message = message.replace(name, flag)
    return message


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See '{self.prog} --help'.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dpgrad", description=dpgrad.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"dpgrad {dpgrad.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, run: Callable[[argparse.Namespace], None], summary: str, details: str = ""
    ) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {details}"
        subparser = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        subparser.set_defaults(run=run)
        return subparser

    demo.add_arguments(command("demo", demo.run, "train a small network privately on Fashion-MNIST"))

    epsilon = command("epsilon", _epsilon, "compute the ε of a planned run")
    _add_run_arguments(epsilon, required=True)

    calibrate = command(
        "calibrate",
        _calibrate,
        "find the noise, steps or batch size for a target ε",
        "Leave out the one to solve for: --noise-multiplier, --steps or --batch-size.",
    )
    calibrate.add_argument("--epsilon", "--target-epsilon", type=float, required=True, help="the ε to stay within")
    _add_run_arguments(calibrate, required=False)

    report = command("report", _report, "print the privacy report of a saved ledger or checkpoint")
    report.add_argument("file", type=Path, metavar="FILE", help="a ledger's JSON file, or a checkpoint")
    report.add_argument("--delta", type=float, help="default: 1e-5, or the first power of ten below 1 / dataset size")
    form = report.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--markdown", action="store_true", help="print Markdown")
    report.add_argument("--plot", type=Path, metavar="IMAGE", help="also save the plots, as .png, .svg or .pdf")
    return parser


def _add_run_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
    """Add the flags that describe a run. `required` says whether its noise and its length must be given."""
    parser.add_argument("--delta", "--target-delta", type=float, required=True, help="well below 1 / dataset size")
    parser.add_argument(
        "--noise-multiplier", type=float, required=required, metavar="SIGMA", help="noise / clipping norm"
    )
    parser.add_argument("--dataset-size", type=_count, metavar="N", help="rows in the training set")
    sampling = parser.add_mutually_exclusive_group()
    sampling.add_argument("--batch-size", type=_count, metavar="B", help="expected rows in a Poisson-sampled batch")
    sampling.add_argument("--sample-rate", type=float, metavar="Q", help="each row's chance to be in a batch")
    length = parser.add_mutually_exclusive_group(required=required)
    length.add_argument("--steps", type=_count, help="optimizer steps")
    length.add_argument("--epochs", type=_epochs, help="passes over the data, each of ceil(N / B) steps")
    parser.add_argument("--accountant", choices=ACCOUNTANTS, default="pld", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _refuse_separators(text: str) -> None:
    """Refuse a number such as 14.000, which is fourteen to some readers and fourteen thousand to others."""
    text = text.strip()
    if not _WITH_SEPARATORS.fullmatch(text):
        return
    remedy = "Write " + re.sub(r"\D", "", text)
    if re.fullmatch(r"\d+\.\d+", text):
        # Suggest the same decimal number in a form that is not ambiguous: 14.000 as 14, and 2.125 as 2.1250.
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
    _print_run(args, extra_json={})


def _calibrate(args: argparse.Namespace) -> None:
    """Fill in the argument that was left out, and print the run that results."""
    target = {"target_epsilon": args.epsilon, "target_delta": args.delta, "accountant": args.accountant}
    length = {"steps": args.steps, "epochs": args.epochs}
    unknown = _left_out(args)
    if unknown == "noise_multiplier":
        sigma = get_noise_multiplier(**target, **length, sample_rate=_sample_rate(args))
        # As text, σ is shortened. Round it up, so that the printed value meets the target too.
        args.noise_multiplier = sigma if args.json else float(round_up(sigma, 5))
    elif unknown == "steps":
        args.steps = get_steps(**target, noise_multiplier=args.noise_multiplier, sample_rate=_sample_rate(args))
    else:
        if args.dataset_size is None:
            raise InvalidArgumentError("Solving for the batch size needs --dataset-size.")
        args.batch_size = get_batch_size(
            **target, **length, noise_multiplier=args.noise_multiplier, dataset_size=args.dataset_size
        )
    if not args.json:
        print(f"{unknown.replace('_', ' ')} = {getattr(args, unknown)}")
    _print_run(args, extra_json={"target_epsilon": args.epsilon, "solved_for": unknown})


def _left_out(args: argparse.Namespace) -> str:
    """Return the name of the one argument that `calibrate` is to solve for."""
    missing = []
    if args.noise_multiplier is None:
        missing.append("noise_multiplier")
    if args.steps is None and args.epochs is None:
        missing.append("steps")
    if args.batch_size is None and args.sample_rate is None:
        missing.append("batch_size")
    if len(missing) != 1:
        raise InvalidArgumentError(
            "Give exactly two of --noise-multiplier, --steps (or --epochs) and --batch-size (or --sample-rate). "
            "The third is solved for."
        )
    return missing[0]


def _print_run(args: argparse.Namespace, extra_json: dict[str, Any]) -> None:
    """Print the ε of the run that `args` describe."""
    rate = _sample_rate(args)
    steps = count_steps(args.steps, args.epochs, rate)
    accountant = create_accountant(args.accountant)
    accountant.step(noise_multiplier=args.noise_multiplier, sample_rate=rate, steps=steps)
    epsilon = accountant.get_epsilon(args.delta)
    warning = delta_warning(args.delta, args.dataset_size)
    if warning:
        print(f"dpgrad {args.command}: warning: {warning}", file=sys.stderr)
    if args.json:
        run = {
            "epsilon": epsilon,
            "delta": args.delta,
            "noise_multiplier": args.noise_multiplier,
            "sample_rate": rate,
            "steps": steps,
            "dataset_size": args.dataset_size,
            "batch_size": args.batch_size,
            "accountant": accountant.mechanism,
        }
        print(as_json(run | extra_json))
    else:
        print(
            f"ε = {round_up(epsilon)} at δ = {round_up(args.delta, 6)} (σ = {args.noise_multiplier:g}, Poisson "
            f"sampling at q = {rate:g}, steps = {steps:,}, {accountant.mechanism.upper()} accountant)"
        )


def _report(args: argparse.Namespace) -> None:
    ledger = _read_ledger(args.file)
    delta = _default_delta(ledger) if args.delta is None else args.delta
    with warnings.catch_warnings(action="ignore", category=PrivacyWarning):  # The report itself has the warning.
        report = PrivacyReport.from_ledger(ledger, delta)
    if args.plot:
        figure = report.plot()
        try:
            figure.savefig(args.plot, dpi=150)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(
                f"Cannot save the plots ({error}). Name a .png, .svg or .pdf file in a writable folder."
            ) from error
    if args.json:
        print(report.to_json())
    elif args.markdown:
        print(report.to_markdown().rstrip())
    else:
        print(report)


def _default_delta(ledger: Ledger) -> float:
    """Return 1e-5, or the first power of ten below 1 / dataset size if that is less."""
    digits = len(str(description_of(ledger).largest_dataset_size))
    return float(f"1e-{max(5, digits)}")


def _read_ledger(path: Path) -> Ledger:
    """Read a ledger's JSON, or the ledger in a file that `torch.save` wrote. The contents tell which, not the name."""
    start = b""
    if os.path.isfile(path) and os.access(path, os.R_OK):  # A pipe can be read only once.
        with path.open("rb") as file:
            start = file.read(2)
    if start not in (_ZIP_START, _PICKLE_START):
        return Ledger.load(path)
    checkpoint = _load_checkpoint(path, is_zip=start == _ZIP_START)
    state = _ledger_state_in(checkpoint)
    if state is None:
        raise InvalidArgumentError(f"{path} holds no ledger. Pass a file that engine.save_checkpoint wrote.")
    try:
        return Ledger.from_state_dict(state)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None


def _load_checkpoint(path: Path, is_zip: bool) -> Any:
    """Return what `torch.save` wrote, without running its code. Refuse a file that would take too much memory."""
    if is_zip:
        with path.open("rb") as file:
            check_archive(file, path, limit_pickle=True)
    elif path.stat().st_size > MAX_PICKLE_BYTES:
        raise InvalidArgumentError(
            f"{path} is too large: the limit for a pickle, or a checkpoint in torch's old format, is "
            f"{MAX_PICKLE_BYTES >> 20} MiB. Save it again with torch.save's defaults."
        )

    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception as error:  # torch raises many unrelated types for a damaged file.
        raise InvalidArgumentError(
            f"{path} is truncated, or is not a checkpoint that loads without running code ({type(error).__name__}). "
            "Pass a dpgrad checkpoint or a ledger's JSON file."
        ) from error


def _ledger_state_in(checkpoint: Any) -> dict[str, Any] | None:
    """Return the state of the ledger or accountant in a checkpoint, with its checksum if one was saved."""
    if not isinstance(checkpoint, dict):
        return None
    if "ledger" in checkpoint:
        state = checkpoint["ledger"]
    elif "privacy_accountant_state_dict" in checkpoint:  # Opacus's
        state = checkpoint["privacy_accountant_state_dict"]
    else:  # The file may be just that state.
        state = checkpoint
    if not isinstance(state, dict) or not ("accountant" in state or "mechanism" in state):
        return None
    run = checkpoint.get("run")
    if isinstance(run, dict) and run.get("ledger_checksum") is not None:
        return state | {"checksum": run["ledger_checksum"]}
    return state


def _spell_out_where_needed() -> None:
    """Write "epsilon" for "ε" to a stream whose encoding lacks it, as a redirected one on Windows does."""

    def spell(error: UnicodeError) -> tuple[str, int]:
        assert isinstance(error, UnicodeEncodeError)
        letters = error.object[error.start : error.end]
        spelled = "".join(_SPELLED.get(letter, "?") for letter in letters)
        return spelled, error.end

    codecs.register_error("dpgrad-spell", spell)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="dpgrad-spell")
