"""`python train.py` with no launcher: be a job of one rank, where DeepSpeed would look for MPI."""

from __future__ import annotations

import os
import sys

from ds_peft_patch.errors import logger
from ds_peft_patch.patches import SINGLE_RANK
from ds_peft_patch.upstream import DeepSpeedPlugin, TrainingArguments
from ds_peft_patch.wrapping import Call

_ANY_PORT = "0"
_LAUNCHER_VARIABLES = (
    "RANK", "WORLD_SIZE", "LOCAL_RANK", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMI_RANK", "PMIX_RANK",
    "MV2_COMM_WORLD_SIZE", "SLURM_JOB_ID", "SLURM_PROCID", "SLURM_NTASKS", "AZUREML_EXPERIMENT_ID", "SM_TRAINING_ENV",
)  # fmt: skip


def become_single_rank() -> bool:
    """Set what a launcher would have set. False if there is a launcher."""
    dist = sys.modules.get("torch.distributed")
    if any(os.environ.get(name, "-1") != "-1" for name in _LAUNCHER_VARIABLES) or (dist and dist.is_initialized()):
        return False
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", _ANY_PORT)
    logger.warning("ds_peft_patch: no launcher found, so DeepSpeed runs as a job of one rank.")
    return True


@SINGLE_RANK.wraps("deepspeed:comm.comm.mpi_discovery")
def _instead_of_mpi(call: Call[None]) -> None:
    if not become_single_rank():
        call()


@SINGLE_RANK.wraps("transformers.training_args:TrainingArguments.__post_init__")
def _before_training_arguments(call: Call[None], arguments: TrainingArguments, /) -> None:
    """accelerate settles here whether the job is distributed, long before DeepSpeed looks for a launcher."""
    if not (_is_zero3(arguments.deepspeed) and become_single_rank()):
        return call()
    # This process may only be checking the arguments, as TRL's command does, before it launches ranks on that port.
    port, os.environ["MASTER_PORT"] = os.environ["MASTER_PORT"], _ANY_PORT
    try:
        return call()
    finally:
        os.environ["MASTER_PORT"] = port


@SINGLE_RANK.wraps("accelerate:DeepSpeedPlugin.__post_init__")
def _after_accelerate_plugin(call: Call[None], plugin: DeepSpeedPlugin, /) -> None:
    call()
    if plugin.hf_ds_config.is_zero3():
        become_single_rank()


def _is_zero3(config: object) -> bool:
    """For a config as Trainer takes it: a dict, a path or JSON text."""
    from accelerate.utils.deepspeed import HfDeepSpeedConfig

    try:
        return bool(config) and HfDeepSpeedConfig(config).is_zero3()
    except (ValueError, TypeError, OSError):
        return False  # Trainer is about to report it.
