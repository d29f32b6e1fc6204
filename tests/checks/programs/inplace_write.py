import copy

import torch
import torch.nn.functional as F
from torch import nn


def broken_step_between_two_backwards(model, opt, x, y):
    out = model(x)
    F.mse_loss(out, y).backward(retain_graph=True)
    opt.step()  # blame
    out.abs().mean().backward()


def broken_foreach_step(model, x):
    opt = torch.optim.AdamW(model.parameters(), foreach=True)
    loss = model(x).mean()
    for _ in range(2):
        loss.backward(retain_graph=True)
        opt.step()  # blame


def broken_lbfgs_reuses_its_loss(model, x):
    opt = torch.optim.LBFGS(model.parameters(), max_iter=1)
    kept = model(x).square().mean()

    def closure():
        loss = model(x).square().mean()
        loss.backward()
        return loss

    opt.step(closure)  # blame
    kept.backward()


def broken_hand_written_update(model, x):
    loss = model(x).square().mean()
    loss.backward(retain_graph=True)
    with torch.no_grad():
        for p in model.parameters():
            p -= 0.1 * p.grad  # blame
    loss.backward()


def broken_dropout_after_relu(model, x):
    hidden = F.relu(model[0](x))
    hidden = nn.Dropout(0.5, inplace=True)(hidden)  # blame
    hidden.sum().backward()


def broken_normalising_by_own_norm(model, x):
    z = model[0](x)
    z /= z.norm(dim=1, keepdim=True)  # blame
    z.sum().backward()


def broken_write_through_a_view(model, x):
    probabilities = model[0](x).softmax(1)
    column = probabilities[:, 0]
    column.zero_()  # blame
    probabilities.sum().backward()


def broken_write_through_detach(model, x):
    out = model(x).sigmoid()
    out.detach().clamp_(0.4, 0.6)  # blame
    out.sum().backward()


def broken_activation_on_a_slice_then_write(model, x):
    out = model[0](x)
    out[:, :2].sigmoid_()
    out[:, 2:] *= 2  # blame
    out.sum().backward()


def broken_slice_times_slice(model, x):
    out = model[0](x)
    out[:, 0].mul_(out[:, 1])  # blame
    out.sum().backward()


def broken_label_buffer(model, x):
    label = torch.ones(16, 1)
    real = F.binary_cross_entropy(model(x).sigmoid(), label)
    label.fill_(0)  # blame
    (real + F.binary_cross_entropy(model(-x).sigmoid(), label)).backward()


def broken_index_tensor_reused(model, x):
    index = torch.zeros(16, 1, dtype=torch.long)
    picked = model[0](x).gather(1, index)
    index += 1  # blame
    picked.sum().backward()


def broken_mask_reused(model, x):
    mask = torch.zeros(16, 8, dtype=torch.bool)
    scores = model[0](x).masked_fill(mask, -1e9)
    mask[:, 0] = True  # blame
    scores.sum().backward()


def broken_state_loaded_before_backward(model, x):
    state = copy.deepcopy(model.state_dict())
    loss = model(x).sum()
    model.load_state_dict(state)  # blame
    loss.backward()


def broken_init_before_backward(model, x):
    loss = model(x).sum()
    nn.init.normal_(model[2].weight)  # blame
    loss.backward()


def broken_shape_changed_in_place(model, x):
    out = model(x).tanh()
    out.squeeze_(1)  # blame
    out.sum().backward()


def broken_out_argument_reuses_a_buffer(model, x):
    buffer, loss = torch.empty(16, 4), 0
    for scale in (1.0, 2.0):
        torch.mul(x, scale, out=buffer)  # blame
        loss = loss + model(buffer).sum()
    loss.backward()


def broken_out_argument_refused(model, x):
    torch.matmul(x, model[0].weight.T, out=torch.empty(16, 8))  # blame


def broken_view_of_a_leaf(model):
    model[0].weight[0] = 0  # blame


def broken_chunk_written(model, x):
    left, right = model[0](x).chunk(2, 1)
    left += right  # blame


def broken_under_autograd_grad(model, x):
    out = model(x.requires_grad_()).exp()
    out += 1  # blame
    torch.autograd.grad(out.sum(), x)


def broken_under_anomaly_mode(model, x):
    with torch.autograd.set_detect_anomaly(True):
        out = model(x).exp()
        out += 1  # blame
        out.sum().backward()


def broken_write_inside_a_function(model, x):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            ctx.mark_dirty(value)
            return value.mul_(2)  # blame

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    Double.apply(model(x).tanh()).sum().backward()


def broken_function_with_setup_context(model, x):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(value):
            return value * value

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.saved_tensors[0] * grad

    hidden = model(x)
    out = Square.apply(hidden)
    hidden.add_(1)  # blame
    out.sum().backward()


def broken_only_the_second_write_matters(model, x):
    unused, used = model(x).exp(), model(x).exp()
    unused += 1
    used += 1  # blame
    used.sum().backward()


def broken_in_double_backward(model, opt, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    model(x).sum().backward()
    opt.step()  # blame
    slope.square().sum().backward()


def healthy_second_backward_with_inputs(model, x):
    critic = nn.Linear(1, 1)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    score = critic(model(x))
    score.mean().backward(retain_graph=True)
    opt.step()
    score.square().mean().backward(inputs=list(critic.parameters()))


def healthy_inputs_given_as_a_generator(model, x):
    model(x).sum().backward(inputs=model.parameters())


def healthy_writes_before_the_save(model, opt, x):
    for _ in range(3):
        hidden = model[0](x)
        hidden += 1
        hidden[:, 0] = 0
        model[2](hidden.relu_()).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad(set_to_none=False)


def broken_write_in_a_custom_backward(model, x):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            ctx.save_for_backward(value)
            return value * value

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].mul_(2) * grad  # blame

    Square.apply(model(x).tanh()).sum().backward()


def broken_update_in_a_hook(model, x):
    def update(weight):
        with torch.no_grad():
            weight -= 0.1 * weight.grad  # blame

    model[2].weight.register_post_accumulate_grad_hook(update)
    (model[2](model[0](x) * model[2].weight.detach())).sum().backward()


def broken_early_in_a_large_graph(model, x):
    first = state = model(x).tanh()
    for _ in range(200):
        state = state.sin()
    first.detach().zero_()  # blame
    state.sum().backward()


def broken_whole_written_after_a_piece_was_saved(model, x):
    hidden = model[0](x)
    value, gate = hidden.chunk(2, dim=1)
    gated = value * gate.sigmoid()
    hidden += 1  # blame
    gated.sum().backward()
