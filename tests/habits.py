"""Things that training scripts do between and inside steps. Only those marked `changes` may change the outcome."""

import copy
import gc
import io
import socket
import threading
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from datasets.fingerprint import Hasher
from deepspeed.runtime.zero import GatheredParameters
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn

BETWEEN, ANYWHERE = ["after step"], ["after forward", "after backward", "after step"]
HABITS = {}


class Habit(NamedTuple):
    run: object
    places: list
    alone: bool  # whether one rank may do it
    changes: bool  # the unpartitioned run then does it too


def habit(places=ANYWHERE, alone=False, changes=False):
    return lambda run: HABITS.setdefault(run.__name__, Habit(run, places, alone, changes))


@habit(alone=True)
def attach_a_loss_module(script):
    script.model.metric = nn.Sequential(nn.L1Loss())


@habit(BETWEEN)
def swap_an_activation(script):
    script.layer.act = nn.Tanh()


@habit(alone=True)
def register_a_buffer(script):
    script.layer.register_buffer("seen", torch.ones(3), persistent=False)


@habit(alone=True)
def add_hooks(script):
    script.layer.register_forward_hook(lambda *args: args[2].detach().norm() and None)
    script.layer.up.register_forward_pre_hook(lambda *_: None)


@habit(alone=True)
def print_the_model(script):
    str(script.model), [repr(param) for param in script.layer.parameters()]


@habit(alone=True)
def count_by_pointer(script):
    seen = set()
    for param in script.model.parameters():
        pointer = param.data_ptr()
        seen.add((param.device, pointer))


@habit(alone=True)
def measure_storage(script):
    {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in script.model.parameters()}


@habit(alone=True)
def count_parameters(script):
    sum(getattr(param, "ds_numel", param.numel()) for param in script.model.parameters())


@habit(alone=True)
def log_norms(script):
    [float(param.data.norm()) for param in script.layer.parameters()]


@habit(alone=True)
def take_a_state_dict(script):
    script.kept = script.model.state_dict()


@habit(alone=True)
def make_an_optimizer(script):
    script.kept = torch.optim.Adagrad(script.model.parameters())


@habit(alone=True)
def hash_a_function_that_holds_the_model(script):
    model = script.model
    try:
        Hasher.hash(lambda row: (row, model))
    except (TypeError, AttributeError, RuntimeError) as error:  # Dataset.map then takes a random fingerprint.
        assert not isinstance(error, RecursionError) or script.is_stock


@habit(BETWEEN, alone=True)
def move_to_where_it_is(script):
    script.model.to("cpu").float()


@habit(BETWEEN, alone=True)
def switch_modes(script):
    script.model.eval().train()


@habit(BETWEEN, alone=True)
def set_requires_grad_again(script):
    for param in script.model.parameters():
        param.requires_grad_(param.requires_grad)


@habit(BETWEEN, alone=True)
def zero_grad(script):
    script.model.zero_grad()


@habit(BETWEEN, alone=True)
def empty_what_is_released(script):
    for param in script.model.parameters():
        if param.ds_status.name == "NOT_AVAILABLE":
            param.data = torch.empty(0)


@habit(alone=True)
def collect_garbage(script):
    gc.collect()


@habit(alone=True)
def dawdle(script):
    time.sleep(0.5)


@habit(alone=True)
def probe_every_port(script):
    """As a cluster's health check does, at this rank's own listeners."""
    script.kept = [socket.create_connection(address) for address in script.side_channels()]


@habit(alone=True)
def copy_the_config_and_a_buffer(script):
    copy.deepcopy([script.config, script.layer.act])


@habit(BETWEEN)
def evaluate(script):
    with torch.no_grad():
        script.engine(script.batch(99, script.rank))


@habit(BETWEEN)
def evaluate_with_grad_on_one_rank(script):
    with torch.set_grad_enabled(script.rank == 0):
        script.engine(script.batch(99, script.rank))


@habit(BETWEEN)
def evaluate_the_bare_model(script):
    with torch.inference_mode(False), torch.no_grad():
        script.model(script.batch(99, script.rank))


@habit()
def average_a_metric(script):
    dist.all_reduce(torch.ones(1))


@habit()
def gather_objects(script):
    dist.all_gather_object([None] * dist.get_world_size(), script.rank)


@habit()
def reduce_without_waiting(script):
    """Rank 0 comes to it only at the end."""

    def start():
        return dist.all_reduce(torch.ones(1), group=group, async_op=True)

    group = dist.new_group(backend="gloo")
    work = start() if script.rank else None
    script.at_end.append(lambda: (work or start()).wait())


@habit()
def report_from_a_thread(script):
    def report():
        time.sleep(0 if script.rank else 2.7)
        dist.all_reduce(torch.ones(1), group=group)

    group = dist.new_group(backend="gloo")
    (thread := threading.Thread(target=report)).start()
    script.at_end.append(thread.join)
    time.sleep(2.5 if script.rank == 1 else 0)


@habit()
def send_to_a_neighbour(script):
    if script.rank < 2:
        (dist.recv if script.rank else dist.send)(torch.ones(1), 1 - script.rank)


@habit(BETWEEN)
def save_gathered_weights(script):
    for param in script.layer.parameters():
        with GatheredParameters(param):
            if script.rank == 0:
                torch.save(param.data.clone(), io.BytesIO())


@habit(BETWEEN)
def gather_by_hand(script):
    for param in script.layer.parameters():
        param.all_gather()
        param.data.clone()
        param.partition()


@habit(BETWEEN)
def scale_one_ranks_copy_for_export(script):
    with GatheredParameters(list(script.layer.parameters())):
        if script.rank == 0:
            script.layer.down.weight.data.mul_(2)
    dist.barrier()


@habit(BETWEEN)
def merge_for_a_server(script):
    if hasattr(script.model, "merge_adapter"):
        with GatheredParameters(list(script.model.parameters())):
            script.model.merge_adapter()
            script.model.unmerge_adapter()


@habit(BETWEEN, changes=True)
def shrink_a_frozen_weight(script):
    with GatheredParameters(script.layer.scale, modifier_rank=0):
        if script.rank == 0:
            script.layer.scale.data.mul_(0.5)


@habit(BETWEEN)
def read_the_masters(script):
    [safe_get_full_fp32_param(param) for param in script.layer.parameters()]


@habit(BETWEEN)
def empty_the_cache(script):
    script.engine.empty_partition_cache()


@habit(BETWEEN)
def checkpoint_and_resume(script):
    if script.engine.micro_steps % script.engine.gradient_accumulation_steps() == 0:
        script.engine.save_checkpoint(script.folder)
        script.engine.load_checkpoint(script.folder)
