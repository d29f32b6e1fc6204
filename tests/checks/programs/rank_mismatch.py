"""These run on one rank. tests/course/test_ranks.py holds the verdicts against two real ones."""

import os
import sys
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

LATEST_GROUP = []  # Torch can deadlock when a dying wrapper is the last to hold its group.


@contextmanager
def process_group():
    if dist.is_initialized():
        yield
        return
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    LATEST_GROUP[:] = [dist.group.WORLD]
    try:
        yield
    finally:
        dist.destroy_process_group()


def update(opt, loss):
    opt.zero_grad()
    loss.backward()
    opt.step()


class Trainer:
    def __init__(self, model):
        self.wrapped = type("Wrapper", (DDP,), {})(model)


def broken_training_through_module(model, opt, x, y):
    with process_group():
        ddp = DDP(model)
        for _ in range(2):
            out = ddp.module(x)  # blame
            update(opt, F.mse_loss(out, y))


def broken_old_name_with_the_wrapper_out_of_sight(model, opt, x, y):
    with process_group():
        trainer = Trainer(model)
        update(opt, F.mse_loss(model(x), y))  # blame
        return trainer


def broken_inner_parts_after_a_healthy_step(model, opt, x, y):
    with process_group():
        ddp = DDP(model)
        update(opt, F.mse_loss(ddp(x), y))
        features = ddp.module[0](x)  # blame
        update(opt, F.mse_loss(ddp.module[2](features), y))


def broken_wrapper_inside_a_larger_model(model, opt, x, y):
    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = DDP(model)

        def forward(self, inputs):
            out = self.net.module(inputs)  # blame
            return F.mse_loss(out, y)

    with process_group():
        task = Task()
        for _ in range(2):
            update(opt, task(x))


def broken_with_a_logged_loss_and_clipping(model, opt, x, y):
    with process_group():
        ddp = DDP(model)
        with torch.no_grad():
            ddp(x)
        loss = F.mse_loss(ddp.module(x), y)  # blame
        loss.backward()
        dist.all_reduce(loss.detach())
        nn.utils.clip_grad_norm_(ddp.parameters(), 1.0)
        opt.step()


def broken_second_backward_of_one_call(model, opt, x, y):
    with process_group():
        ddp = DDP(model)
        out = ddp(x)  # blame
        F.mse_loss(out, y).backward(retain_graph=True)
        out.abs().mean().backward()
        opt.step()


def broken_unused_weight(model, opt, x, y):
    with process_group():
        model.spare = nn.Parameter(torch.ones(1))
        opt.add_param_group({"params": [model.spare]})
        ddp = DDP(model)
        for _ in range(2):
            update(opt, F.mse_loss(ddp(x), y))  # blame


def cautioned_step_after_no_sync(model, opt, x, y):
    with process_group():
        ddp = DDP(model)
        with ddp.no_sync():
            F.mse_loss(ddp(x), y).backward()  # blame
        opt.step()


def healthy_accumulation_under_no_sync(model, opt, x, y):
    with process_group():
        ddp = DDP(model)
        for number in range(6):
            is_last = number % 3 == 2
            with nullcontext() if is_last else ddp.no_sync():
                F.mse_loss(ddp(x), y).backward()
            if is_last:
                opt.step()
                opt.zero_grad()


def healthy_accumulation_through_module(model, opt, x, y):
    with process_group():
        ddp = DDP(model)
        F.mse_loss(ddp.module(x[:8]), y[:8]).backward()
        F.mse_loss(ddp(x[8:]), y[8:]).backward()
        opt.step()


def healthy_validation_through_module(model, opt, x, y):
    with process_group():
        ddp = DDP(model)
        for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode):
            update(opt, F.mse_loss(ddp(x), y))
            with mode():
                F.mse_loss(ddp.module(x), y).item()


def healthy_adversarial_input_through_module(model, opt, x, y):
    with process_group():
        ddp, x = DDP(model), x.requires_grad_()
        F.mse_loss(ddp.module(x), y).backward()
        update(opt, F.mse_loss(ddp(x.detach() + 0.1 * x.grad.sign()), y))


def healthy_critic_unwrapped_for_the_generator(model, opt, x, y):
    with process_group():
        critic, generator = DDP(model), DDP(nn.Linear(4, 4))
        opt_g = torch.optim.SGD(generator.parameters(), 0.1)
        for _ in range(2):
            update(opt_g, critic.module(generator(x)).mean())
            update(opt, F.mse_loss(critic(x), y))


def healthy_gradients_averaged_by_hand(model, opt, x, y):
    with process_group():
        ddp = DDP(model)
        F.mse_loss(ddp.module(x), y).backward()
        for weight in ddp.parameters():
            dist.all_reduce(weight.grad)
            weight.grad /= dist.get_world_size()
        opt.step()


def healthy_one_call_of_the_wrapper_prepares_it(model, opt, x, y):
    with process_group():
        ddp = DDP(model)
        update(opt, F.mse_loss(ddp(x), y) + ddp.module(-x).square().mean())


def healthy_forward_called_by_name(model, opt, x, y):
    with process_group():
        ddp = DDP(model)
        update(opt, F.mse_loss(ddp.forward(x), y))


def healthy_unused_weight_that_is_searched_for(model, opt, x, y):
    with process_group():
        model.spare = nn.Parameter(torch.ones(1))
        opt.add_param_group({"params": [model.spare]})
        ddp = DDP(model, find_unused_parameters=True)
        for _ in range(2):
            update(opt, F.mse_loss(ddp(x), y))


def healthy_reentrant_checkpoint(model, opt, x, y):
    with process_group():
        model.forward = lambda x: checkpoint(model[2], model[0](x), use_reentrant=True)
        ddp = DDP(model)
        for _ in range(2):
            update(opt, F.mse_loss(ddp(x), y))


def healthy_model_that_was_never_wrapped(model, opt, x, y):
    with process_group():
        other = DDP(nn.Linear(4, 4))
        with torch.no_grad():
            x = other(x)
        update(opt, F.mse_loss(model(x), y))
