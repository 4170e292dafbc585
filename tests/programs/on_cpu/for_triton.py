"""Runs Triton's kernels on the CPU, in its interpreter."""

import os

import wrapt

os.environ["TRITON_INTERPRET"] = "1"


@wrapt.when_imported("triton.runtime.interpreter")
def _(module):
    @wrapt.patch_function_wrapper(module, "_implicit_cvt")
    def floats_too(original, _, args, kwargs):
        """A compiled kernel gets a float as a scalar tensor, and may call its methods."""
        if not isinstance(args[0], float):
            return original(*args, **kwargs)
        values = module.np.array(args, dtype=module.np.float32)
        return module.tl.tensor(module.TensorHandle(values, module.tl.float32), module.tl.float32)


@wrapt.when_imported("liger_kernel.ops.rms_norm")
def _(module):
    """libdevice is CUDA's."""
    module.rsqrt = lambda value: module.tl.rsqrt(value)
