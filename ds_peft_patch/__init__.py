"""Makes models that DeepSpeed ZeRO-3 has partitioned behave like unpartitioned ones. Importing it activates it.

PYTEST_DONT_REWRITE: under DS_PEFT_PATCH=1 this package is imported before pytest, which would warn about that.
"""

from ds_peft_patch.activation import disable, disabled, enable, status
from ds_peft_patch.api import full_state_dict, gathered, unpartitioned
from ds_peft_patch.architectures.registry import register_architecture
from ds_peft_patch.errors import PatchWarning, PeerError, RankMismatchError, UnsupportedError, ZeroPatchError

__version__ = "0.3.0"
__all__ = [
    "PatchWarning",
    "PeerError",
    "RankMismatchError",
    "UnsupportedError",
    "ZeroPatchError",
    "disable",
    "disabled",
    "enable",
    "full_state_dict",
    "gathered",
    "register_architecture",
    "status",
    "unpartitioned",
]

enable()
