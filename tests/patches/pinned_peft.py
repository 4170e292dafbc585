"""Training as Video-LLaVA's repository does it, on the PEFT that it pins. For test_old_library.py."""

import sys
import warnings
from pathlib import Path

import ds_peft_patch
import ds_peft_patch_launcher as launcher

launcher.prepare()
import deepspeed  # noqa: E402
import peft  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from torch import nn  # noqa: E402

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000},
}


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = transformers.PretrainedConfig()
        self.image, self.video = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, rank):
        return (self.video if rank else self.image)(torch.ones(1, 6)).square().mean()


def adapted():
    torch.manual_seed(0)
    model = peft.get_peft_model(Towers(), peft.LoraConfig(r=2, target_modules=["image", "video"]))
    return model, torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.1)


def train_and_save(folder):
    (plain, plain_optimizer), (model, optimizer) = adapted(), adapted()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", ds_peft_patch.PatchWarning)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]
    for _ in range(2):
        engine.backward(engine(engine.global_rank))  # Without lockstep, the two towers' shards would be mixed.
        engine.step()
        ((plain(0) + plain(1)) / 2).backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()
    state = {}
    for name, param in model.named_parameters():
        if "lora_" in name:
            with deepspeed.zero.GatheredParameters([param]):
                state[name] = param.data.detach().cpu().clone()
    if engine.global_rank == 0:
        model.save_pretrained(folder, state_dict=state)
        torch.testing.assert_close(torch.load(Path(folder, "adapter_model.bin")), peft.get_peft_model_state_dict(plain))
    return [str(warning.message) for warning in warned if warning.category is ds_peft_patch.PatchWarning]


outcome = launcher.run_forked(lambda: train_and_save(sys.argv[1]), 2, timeout=100)
assert outcome.ok, outcome.report()
print(*(f"WARNED {warning}" for warning in outcome.ranks[0].value), sep="\n")
print(*(f"STATUS {name} {status.state}" for name, status in ds_peft_patch.status().items()), sep="\n")
