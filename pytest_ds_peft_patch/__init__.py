"""The pytest plugin of ds_peft_patch.

It is a package of its own because pytest imports it in every run, and importing ds_peft_patch would activate that.
"""

pytest_plugins = ["pytest_ds_peft_patch.plugin"]
