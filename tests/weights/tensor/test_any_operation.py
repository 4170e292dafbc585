"""Operations drawn from torch's own list, on weights and gradients of drawn shapes, against plain tensors.

`DRAWS=all` runs every operation.
"""

import itertools
import os
import random
import warnings

import pytest
import tiny
import torch
from deepspeed.utils import safe_get_full_grad
from harness import gathered_names, whole
from torch import nn
from torch.utils._pytree import tree_map

import ds_peft_patch

DRAWS = os.environ.get("DRAWS", "70")
# Their results are uninitialized memory, depend on the memory around a view, or are not dense tensors.
UNDEFINED = ("empty", "as_strided", "resize", "sparse", "jiterator", "max_unpool", "linalg.ldl_solve", "linalg.lstsq")


def can_be_weight(value):
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return dense and value.is_floating_point() and value.numel() > 0


def weights_in(sample):
    tensors = filter(can_be_weight, (sample.input, *sample.args))
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def draws(seed, dtypes=(torch.float32, torch.float32, torch.bfloat16, torch.float64)):
    from torch.testing._internal.common_methods_invocations import op_db

    draw = random.Random(seed)
    usable = [op for op in op_db if not any(word in op.name for word in UNDEFINED)]
    for op in usable if DRAWS == "all" else draw.sample(usable, int(DRAWS)):
        dtype = draw.choice(dtypes)
        torch.manual_seed(seed)
        samples = op.sample_inputs(tiny.device(), dtype) if op.supports_dtype(dtype, tiny.device()) else []
        if samples := [sample for sample in itertools.islice(samples, 12) if can_be_weight(sample.input)]:
            variant = draw.choice([form for form in (op.op, op.method_variant, op.inplace_variant) if form])
            yield op.name, variant, draw.choice(samples), draw


def layouts(tensors):
    return [(tensor.shape, tensor.stride()) for tensor in tensors]


def outcome(variant, sample, params, through):
    """The result or the kind of error, with `params` in place of the sample's first tensors."""
    params = iter(params)
    first, *rest = (through(next(params)) if can_be_weight(value) else value for value in (sample.input, *sample.args))
    rest, options = tree_map(
        lambda x: x.clone() if type(x) is torch.Tensor and not can_be_weight(x) else x, (rest, sample.kwargs)
    )
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            result = variant(first, *rest, **options)
            return tree_map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, result)
    except ds_peft_patch.UnsupportedError:
        raise
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("ranks", [pytest.param(n, marks=pytest.mark.zero3(n, timeout=600)) for n in (1, 2, 3)])
def test_operation_gives_the_plain_tensors_result(job, ranks):
    warnings.simplefilter("ignore")
    wrong, ran = [], 0
    for name, variant, sample, draw in draws(seed=ranks):
        plain, model = (nn.ParameterList(weights_in(sample)) for _ in "12")
        job.configure(threshold=draw.choice([0, 30])).partition(model)
        for param in model.parameters():
            if param.ds_persist:
                param.all_gather_coalesced([param]).wait()  # as an engine keeps it
        before = gathered_names(model)
        through = draw.choice([lambda p: p, lambda p: p.data])
        given = [through(param) for param in plain]
        laid_out = layouts(given)
        want = outcome(variant, sample, given, lambda tensor: tensor)
        try:
            got = outcome(variant, sample, model, through)
            stored = [whole(param) for param in model.parameters()]
            if isinstance(want, type) or want is None:
                assert got == want
            else:
                torch.testing.assert_close(got, want, equal_nan=True)
            torch.testing.assert_close(stored, list(plain.parameters()), equal_nan=True)
            assert gathered_names(model) == before
            ran += 1
        except ds_peft_patch.UnsupportedError:
            assert layouts(given) != laid_out, name  # only a change of layout in place may be refused
        except AssertionError as error:
            wrong.append(f"{name} ({variant}): {error}"[:300])
    assert not wrong, "\n".join(wrong)
    assert ran > 35


@pytest.mark.parametrize("ranks", [pytest.param(n, marks=pytest.mark.zero3(n, timeout=600)) for n in (2, 3)])
def test_operation_gives_the_plain_gradients_result(job, ranks):
    """One engine has the weights for all operations. With 2 ranks, the shards hold a loss scale."""
    warnings.simplefilter("ignore")
    cases, wrong = list(draws(seed=10 + ranks, dtypes=[torch.float32])), []
    values = [weights_in(sample) for _, _, sample, _ in cases]
    model = nn.ModuleList(nn.ParameterList(map(torch.zeros_like, tensors)) for tensors in values)
    engine = job.engine(model)
    engine.optimizer.override_loss_scale(8.0 if ranks == 2 else 1.0)
    pairs = [pair for params, tensors in zip(model, values, strict=True) for pair in zip(params, tensors, strict=True)]
    engine.backward(sum((param * value).sum() for param, value in pairs))
    for (name, variant, sample, draw), params in zip(cases, model, strict=True):
        plain = [param.grad.clone() for param in params]
        through = draw.choice([lambda p: p.grad, lambda p: p.grad.data])
        laid_out = layouts(plain)
        want = outcome(variant, sample, plain, lambda grad: grad)
        try:
            got = outcome(variant, sample, params, through)
            if isinstance(want, type) or want is None:
                assert got == want
            else:
                torch.testing.assert_close(got, want, equal_nan=True)
            torch.testing.assert_close(
                [safe_get_full_grad(p) / engine.optimizer.loss_scale for p in params], plain, equal_nan=True
            )
        except ds_peft_patch.UnsupportedError:
            assert layouts(plain) != laid_out, name
        except AssertionError as error:
            wrong.append(f"{name} ({variant}): {error}"[:300])
    assert not wrong, "\n".join(wrong)
    assert len(cases) > 35
