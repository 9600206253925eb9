"""Keeps the module paths of release 0.1 importable.

A pickle names each class by the module that defined it, so it opens only if that path still imports. An old path
imports as an empty module that looks up each name where it is today, so no class exists twice.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: Each old module, and the module that holds its names.
MOVED_MODULES = {
    "dpgrad.accountants.arguments": "dpgrad.accountants.checks",
    "dpgrad.agreement": "dpgrad.training.rank_agreement",
    "dpgrad.arguments": "dpgrad._base.checks",
    "dpgrad.capture.bags": "dpgrad.capture.rules.embedding_bag",
    "dpgrad.capture.broadcasts": "dpgrad.capture.rules.broadcasts",
    "dpgrad.capture.class_losses": "dpgrad.capture.rules.class_losses",
    "dpgrad.capture.custom": "dpgrad.capture.rules.registered",
    "dpgrad.capture.empty": "dpgrad.capture.empty_batch",
    "dpgrad.capture.fallback": "dpgrad.capture.rules.fallback",
    "dpgrad.capture.hooks": "dpgrad.capture.user_hooks",
    "dpgrad.capture.layers": "dpgrad.capture.rules.layers",
    "dpgrad.capture.lstm": "dpgrad.capture.rules.lstm",
    "dpgrad.capture.modules": "dpgrad.capture.wrapping",
    "dpgrad.capture.probe": "dpgrad.capture.escape_probe",
    "dpgrad.capture.products": "dpgrad.capture.rules.products",
    "dpgrad.capture.recurrent": "dpgrad.capture.rules.recurrent",
    "dpgrad.capture.slots": "dpgrad.capture.parameters",
    "dpgrad.capture.use": "dpgrad.capture.call",
    "dpgrad.checkpoints": "dpgrad.training.checkpoints",
    "dpgrad.clipping": "dpgrad.mechanisms.clipping",
    "dpgrad.collation": "dpgrad.data.collation",
    "dpgrad.distributed.replicated": "dpgrad.models.ddp",
    "dpgrad.distributed.sharded": "dpgrad.models.fsdp",
    "dpgrad.fetching": "dpgrad.data.bulk_fetch",
    "dpgrad.gaussian": "dpgrad.mechanisms.gaussian_noise",
    "dpgrad.grad_sample_module": "dpgrad.models.grad_sample_module",
    "dpgrad.grad_samplers.conv_cost": "dpgrad.grad_samplers.conv.cost",
    "dpgrad.grad_samplers.conv_ghost": "dpgrad.grad_samplers.conv.ghost",
    "dpgrad.grad_samplers.conv_groups": "dpgrad.grad_samplers.conv.groups",
    "dpgrad.grad_samplers.conv_kernels": "dpgrad.grad_samplers.conv.kernels",
    "dpgrad.grad_samplers.conv_shape": "dpgrad.grad_samplers.conv.shape",
    "dpgrad.grad_samplers.conv_unfold": "dpgrad.grad_samplers.conv.unfold",
    "dpgrad.loader": "dpgrad.data.loader",
    "dpgrad.loss_scaling": "dpgrad.training.grad_scaler",
    "dpgrad.losses": "dpgrad.capture.losses",
    "dpgrad.optimizer": "dpgrad.training.optimizer",
    "dpgrad.other_optimizers": "dpgrad.capture.other_optimizers",
    "dpgrad.packing": "dpgrad.mechanisms.packing",
    "dpgrad.padding": "dpgrad.data.padding",
    "dpgrad.plots": "dpgrad.report.plots",
    "dpgrad.randomness": "dpgrad.mechanisms.randomness",
    "dpgrad.release": "dpgrad.mechanisms.release",
    "dpgrad.report_text": "dpgrad.report.text",
    "dpgrad.run_state": "dpgrad.training.run_state",
    "dpgrad.sampling": "dpgrad.mechanisms.sampling",
    "dpgrad.structures": "dpgrad._base.containers",
    "dpgrad.supervisor": "dpgrad.training.ledger_keeper",
    "dpgrad.tracing.axes": "dpgrad.tracing.axis_rules",
    "dpgrad.tracing.inference": "dpgrad.tracing.propagation",
    "dpgrad.tracing.selection": "dpgrad.tracing.index_rules",
    "dpgrad.tracing.state": "dpgrad.tracing.state_writes",
    "dpgrad.trainers.lightning_checks": "dpgrad.trainers.lightning.checks",
    "dpgrad.trainers.lightning_logs": "dpgrad.trainers.lightning.logs",
    "dpgrad.trainers.lightning_steps": "dpgrad.trainers.lightning.steps",
    "dpgrad.trainers.run": "dpgrad.trainers.session",
    "dpgrad.trainers.transformers_checks": "dpgrad.trainers.transformers.checks",
    "dpgrad.validation": "dpgrad.capture.validation",
    "dpgrad.verification": "dpgrad.models.verification",
    "dpgrad.wrappers": "dpgrad.models.wrappers",
}

#: The names of an old module that are somewhere else than `MOVED_MODULES` says, or are spelt differently.
MOVED_NAMES = {
    "dpgrad.collation.Layout": "dpgrad.data.collation.BatchLayout",
    "dpgrad.loader.BatchMemoryManager": "dpgrad.training.memory_manager.BatchMemoryManager",
    "dpgrad.loader._Progress": "dpgrad.data.progress.Progress",
    "dpgrad.run_state.Run": "dpgrad.training.run_state.RunIdentity",
    "dpgrad.sampling.Draw": "dpgrad.data.draws.Draw",
    "dpgrad.sampling.Piece": "dpgrad.data.draws.Piece",
    "dpgrad.sampling.records_of": "dpgrad.data.records.records_of",
    "dpgrad.sampling.underlying_rows": "dpgrad.data.records.underlying_rows",
}


class _OldModule(ModuleType):
    """A module that has no names of its own, and hands out those that moved away from it."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        if name.startswith("__"):  # With the new module's `__path__`, its submodules could be imported a second time.
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        usual_path = f"{MOVED_MODULES[self.__name__]}.{name}"
        new_path = MOVED_NAMES.get(f"{self.__name__}.{name}", usual_path)
        new_module, _, new_name = new_path.rpartition(".")
        return getattr(import_module(new_module), new_name)

    def __dir__(self) -> list[str]:
        names = set(dir(import_module(MOVED_MODULES[self.__name__])))
        for old_path in MOVED_NAMES:
            old_module, _, old_name = old_path.rpartition(".")
            if old_module == self.__name__:
                names.add(old_name)
        return [name for name in names if not name.startswith("__")]


class _OldPathImporter:
    """The finder and the loader of the modules in `MOVED_MODULES`."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in MOVED_MODULES:
            return None
        return ModuleSpec(fullname, self)  # type: ignore[arg-type]  # `importlib.abc.Loader` is slow to import.

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        # A missing dependency must fail the import, and not the first use of a name.
        import_module(MOVED_MODULES[module.__name__])


def install() -> None:
    """Let Python import the old paths. It asks this finder last, so only for modules that have no file."""
    sys.meta_path.append(_OldPathImporter())
