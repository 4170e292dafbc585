"""What a Trainer under DeepSpeed needs on a machine with no GPU, with the plugin or without."""

import atexit
import importlib
import os
import time

import wrapt

# gloo's thread takes the GIL to free the last collective's tensors, and aborts the process if Python is ending by then
# (pytorch/pytorch#179291). A run with the plugin gets no such help, which might hide a fault of ours.
if os.environ.get("DS_PEFT_PATCH") != "1":
    atexit.register(time.sleep, 0.2)

for name in os.environ.get("STAND_INS", "").split():
    importlib.import_module(f"for_{name}")


@wrapt.when_imported("deepspeed.comm.torch")
def _(module):
    """ZeRO-3 never uses the shared-memory op, which compiles for 45 s and leaks 66 MB a rank."""
    module.build_shm_op = lambda: None


@wrapt.when_imported("transformers.training_args")
def _(module):
    @wrapt.patch_function_wrapper(module, "TrainingArguments.__post_init__")
    def tell_deepspeed_of_the_ranks(original, arguments, args, kwargs):
        """accelerate does this only on GPUs."""
        original(*args, **kwargs)
        if arguments.deepspeed and arguments.world_size > 1:
            import deepspeed

            deepspeed.init_distributed("gloo")
