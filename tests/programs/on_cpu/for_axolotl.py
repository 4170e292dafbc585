"""What axolotl needs on a CPU."""

import os

import wrapt

os.environ |= {"AXOLOTL_DO_NOT_TRACK": "1", "LOG_LEVEL": "INFO"}  # It would filter the plugin's log out.


@wrapt.when_imported("transformers.training_args")
def _(module):
    @wrapt.patch_function_wrapper(module, "TrainingArguments.__post_init__")
    def on_the_cpu(original, arguments, args, kwargs):
        """It has no setting for this."""
        arguments.use_cpu = True
        original(*args, **kwargs)


@wrapt.when_imported("accelerate.state")
def _(module):
    @wrapt.patch_function_wrapper(module, "PartialState.__init__")
    def of_cpu_ranks(original, _, args, kwargs):
        """It makes this state itself, and without `cpu` each rank would take itself to be alone."""
        original(**kwargs | {"cpu": True})


@wrapt.when_imported("axolotl.loaders.model")
def _(module):
    """It would give each rank the GPU of its number. And it loads before it makes `TrainingArguments`."""

    @wrapt.patch_function_wrapper(module, "ModelLoader._set_device_map_config")
    def without_a_map(original, loader, *_):
        original()
        loader.model_kwargs.pop("device_map", None)
        if loader.cfg.deepspeed:
            import deepspeed

            deepspeed.init_distributed("gloo")

    @wrapt.patch_function_wrapper(module, "ModelLoader._load_adapters")
    def seeded(original, *_):
        """Its own seed comes after it has made the adapter."""
        module.torch.manual_seed(0)
        return original()


@wrapt.when_imported("axolotl.train")
def _(module):
    """The card's table fails without figures for a GPU's memory."""
    module.create_model_card = lambda *_: None
