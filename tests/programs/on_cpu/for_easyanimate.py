"""What EasyAnimate's script needs on a CPU."""

import sys
import types

import wrapt

# It uses neither. The second describes torchvision's operators, which do not load beside a CPU build of torch.
for name in ("albumentations", "torchvision._meta_registrations"):
    sys.modules[name] = types.ModuleType(name)


@wrapt.when_imported("torch")
def _(torch):
    torch.Tensor.cuda = lambda self: self
    torch.cuda.ipc_collect = lambda: None


@wrapt.when_imported("accelerate.accelerator")
def _(module):
    @wrapt.patch_function_wrapper(module, "Accelerator.__init__")
    def tell_deepspeed_of_the_ranks(original, _, args, kwargs):
        import deepspeed

        original(*args, **kwargs)
        deepspeed.init_distributed("gloo")


@wrapt.when_imported("diffusers.pipelines.pipeline_utils")
def _(module):
    """The script's validation passes the dtype before the device, which fails on a GPU too."""
    wrapt.wrap_function_wrapper(module, "DiffusionPipeline.to", lambda original, _, args, __: original(*args[::-1]))
