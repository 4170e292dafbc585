"""Other libraries' classes, as patches' targets and as types, without importing those libraries."""

from typing import Any, TypeAlias

ZERO = "deepspeed:runtime.zero"
ENGINE = "deepspeed:DeepSpeedEngine"
OPTIMIZER = f"{ZERO}.stage3.DeepSpeedZeroOptimizer_Stage3"
OFFLOAD = f"{ZERO}.parameter_offload.DeepSpeedZeRoOffload"  # It hooks the modules, also where nothing is offloaded.
COORDINATOR = f"{ZERO}.partitioned_param_coordinator.PartitionedParameterCoordinator"
INIT = f"{ZERO}.partition_parameters.Init"
INIT_BASE = f"{ZERO}.partition_parameters.InsertPostInitMethodToModuleSubClasses"
GATHERED = f"{ZERO}.partition_parameters.GatheredParameters"

CHECKPOINT_KEY = "ds_peft_patch"  # in the optimizer's file: what flat buffers cannot say. DeepSpeed ignores it
ADAMS = frozenset(("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"))  # They all have the same state.

# Their attributes differ between the supported releases, so no type checker can know them.
DeepSpeedEngine: TypeAlias = Any
Optimizer: TypeAlias = Any
Offload: TypeAlias = Any
Init: TypeAlias = Any
GatheredParameters: TypeAlias = Any
DeepSpeedPlugin: TypeAlias = Any
HfDeepSpeedConfig: TypeAlias = Any
PreTrainedModel: TypeAlias = Any
Trainer: TypeAlias = Any
TrainingArguments: TypeAlias = Any
ModelMixin: TypeAlias = Any


def is_one_of(optimizer: object, names: frozenset[str]) -> bool:
    """Whether it is of such a class of torch, DeepSpeed or transformers. Other packages use these names too."""
    packages = ("torch.optim", "deepspeed.ops", "transformers.optimization")
    return any(cls.__name__ in names and cls.__module__.startswith(packages) for cls in type(optimizer).mro())
