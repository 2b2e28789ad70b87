"""The pretend GPU itself: it must catch each fault that the other tests rely on it to catch."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fsl_fast import Episodes
from fsl_fast.common.transfers import to_device
from python_tests.gpu.pretend import waits
from python_tests.gpu.pretend.process import on_pretend_gpu

MIXED = {
    "sum": lambda x: x + torch.ones(4),
    "product": lambda x: torch.ones(2, 4) @ x,
    "cat": lambda x: torch.cat([x, torch.ones(4)]),
    "into a host's number": lambda x: torch.zeros(()).add_(x.sum()),
    "index": lambda x: torch.ones(4)[x.long()],
    "index_select": lambda x: x.index_select(0, torch.arange(2)),
    "values": lambda x: x.index_put_((x.long(),), torch.ones(4)),
    "layer": lambda x: nn.Linear(4, 2)(x),
    "host's generator": lambda x: x.uniform_(generator=torch.Generator()),
    "GPU's generator": lambda x: torch.rand(4, generator=torch.Generator("cuda")),
    "numpy": lambda x: x.numpy(),
}
WAITING = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "to": lambda x: torch.ones(4).cuda(),
    "copy_": lambda x: x.copy_(torch.ones(4)),
    "tensor": lambda x: torch.tensor([1, 2], device="cuda"),
    "new_tensor": lambda x: x.new_tensor([1, 2]),
    "not pinned": lambda x: torch.ones(4).to("cuda", non_blocking=True),
    "pinned, but blocking": lambda x: torch.ones(4).pin_memory().cuda(),
    "pinned, with gaps": lambda x: torch.ones(8).pin_memory()[::2].cuda(non_blocking=True),
    "host's index": lambda x: x[torch.arange(2)],
    "list as index": lambda x: x[[0, 2]],
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "solve": lambda x: torch.linalg.solve(x.diag(), x),
    "synchronize": lambda x: torch.cuda.synchronize(),
    "event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
    "in a thread": lambda x: ThreadPoolExecutor(1).submit(lambda: torch.ones(4).cuda()).result(),
}
NOT_WAITING = {
    "factory": lambda x: x + torch.arange(4, device="cuda"),
    "number": lambda x: x * torch.tensor(2.0),
    "GPU's index": lambda x: x[x.long()],
    "fill by a mask": lambda x: x.__setitem__(x > 0, 2.0),
    "solve_ex": lambda x: torch.linalg.solve_ex(x.diag(), x),
    "to_device": lambda x: to_device(torch.ones(4), x.device),
    "pinned": lambda x: x.copy_(torch.zeros(8, pin_memory=True)[:4], non_blocking=True),
    "streams": lambda x: torch.cuda.Stream().wait_stream(torch.cuda.current_stream()),
}


@on_pretend_gpu
def test_the_pretend_gpu_refuses_mixed_devices():
    for fault in MIXED.values():
        with pytest.raises((RuntimeError, TypeError), match="device"):
            fault(torch.ones(4, device="cuda"))


@on_pretend_gpu
def test_the_pretend_gpu_counts_each_wait_and_nothing_else():
    for name, work in (WAITING | NOT_WAITING).items():
        with waits.recorded() as found:
            work(torch.ones(4, device="cuda"))
        assert len(found) == (name in WAITING), name


@on_pretend_gpu
def test_the_pretend_gpu_names_the_line_that_waits():
    rows = torch.arange(2, device="cuda")[None]
    with waits.recorded() as found:
        Episodes(rows, rows, rows, 2)
    assert {wait.place.partition(":")[0] for wait in found} == {"ops/episodes.py"}


@on_pretend_gpu
def test_a_pretend_download_arrives_only_with_a_wait():
    arriving = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    assert arriving.isnan().all()
    torch.cuda.synchronize()
    assert arriving.tolist() == [1, 1, 1, 1]


@on_pretend_gpu
def test_the_pretend_gpu_has_cudas_autocast():
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16
        assert (x @ x).softmax(1).dtype == torch.float32  # the CPU's autocast would leave it in bfloat16
        assert (x.cpu() @ x.cpu()).dtype == torch.float32


@on_pretend_gpu
def test_the_pretend_gpu_has_a_random_stream_of_its_own():
    def draw():
        torch.cuda.manual_seed(1)
        x = torch.rand(9, device="cuda")
        return torch.cat([x, torch.randn_like(x), nn.functional.dropout(x), torch.randint(1, 9, (9,), device="cuda")])

    before = torch.get_rng_state()
    assert torch.equal(draw(), draw())
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
@on_pretend_gpu
def test_a_pretend_graph_of_a_fused_step_equals_the_cpus_steps(kind):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.LSTMCell(16, 2))
    network, batches = copy.deepcopy(plain).to("cuda", memory_format=torch.channels_last), torch.randn(4, 5, 3, 4, 4)
    shared, captured = ({"momentum": 0.9}, {}) if kind == "SGD" else ({}, {"capturable": True})
    slow = getattr(torch.optim, kind)(plain.parameters(), 0.01, **shared)
    fused = getattr(torch.optim, kind)(network.parameters(), 0.01, **shared, **captured, fused=True)

    def step(network, optimizer, images):
        optimizer.zero_grad()
        network(images)[0].square().sum().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()

    step(network, fused, images := batches[0].cuda())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(network, fused, images)
    for batch in batches[1:]:
        images.copy_(batch)
        graph.replay()
    for batch in batches:
        step(plain, slow, batch)
    assert_close(network.cpu().state_dict(), plain.state_dict())


@on_pretend_gpu
def test_a_pretend_graph_freezes_the_hosts_values_and_refuses_a_wait():
    x, factor = torch.ones(2, device="cuda"), torch.tensor(2.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, noise = x.add_(1) * factor, torch.rand_like(x)
    assert x.tolist() == [1, 1] and y.isnan().all()
    factor.fill_(10)
    graph.replay()
    first_noise = noise.tolist()
    graph.replay()
    assert y.tolist() == [6, 6] and noise.tolist() != first_noise
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()
