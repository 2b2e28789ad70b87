"""The same jobs without fsl_fast's kernels or pipeline: plain PyTorch, easyfsl, ncnn, faiss and ONNX runtimes.

python benchmarks/peers.py epoch|easyfsl FOLDER
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def conv_bn(inputs: int, outputs: int, size: int = 3) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, mct: bool) -> None:
        super().__init__()
        self.units = nn.ModuleList(conv_bn(before, width) for before in (inputs, width, width))
        self.skip, self.mct = conv_bn(inputs, width, 3 if mct else 1), mct

    def forward(self, x: Tensor) -> Tensor:
        activate = nn.ReLU(inplace=True) if self.mct else nn.LeakyReLU(0.1, inplace=True)
        first, second, third = self.units
        return F.max_pool2d(activate(third(activate(second(activate(first(x))))) + self.skip(x)), 2, ceil_mode=self.mct)


def resnet12(mct: bool = False) -> nn.Sequential:
    widths = [3, 64, 128, 256, 512] if mct else [3, 64, 160, 320, 640]
    return nn.Sequential(*(Block(*pair, mct) for pair in pairwise(widths)), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def in_runtimes(path: Path, images: np.ndarray) -> list[Callable[[], object]]:
    """An ONNX file in onnxruntime, in OpenVINO in float32, and in OpenVINO at its default precision."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import onnxruntime
    import openvino

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runs: list[Callable[[], object]] = [partial(onnxruntime.InferenceSession(path, options).run, None, {"x": images})]
    for precision in {"INFERENCE_PRECISION_HINT": "f32"}, {}:
        settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), **precision}
        runs.append(partial(openvino.Core().compile_model(path, "CPU", settings), images))
    return runs


def on_ncnn(network: nn.Sequential) -> Callable[[Tensor], Tensor]:
    """A ResNet12 in float32 with BN folded, its activations fused, and ncnn's Winograd convolution."""
    import ncnn

    lines, weights = ["Input in 0 1 x0"], []

    def convolve(unit: Any, source: str, target: str, activated: bool) -> None:
        conv = nn.utils.fuse_conv_bn_eval(*unit)
        size = conv.kernel_size[0]
        settings = f"0={conv.out_channels} 1={size} 4={size // 2} 5=1 6={conv.weight.numel()}"
        lines.append(f"Convolution {target} 1 1 {source} {target} {settings}" + " 9=2 -23310=1,0.1" * activated)
        weights.extend([bytes(4), *(x.detach().contiguous().numpy().tobytes() for x in (conv.weight, conv.bias))])

    for n, block in enumerate(network[:4]):
        lines.append(f"Split split{n} 1 2 x{n} a{n} s{n}")
        for unit, (source, target) in zip(block.units, pairwise("abcd"), strict=True):
            convolve(unit, f"{source}{n}", f"{target}{n}", target != "d")
        convolve(block.skip, f"s{n}", f"t{n}", False)
        lines += [f"BinaryOp e{n} 2 1 d{n} t{n} e{n} 0=0", f"Pooling f{n} 1 1 e{n} f{n} 0=0 1=2 2=2 5=1"]
        lines.append(f"ReLU relu{n} 1 1 f{n} x{n + 1} 0=0.1")
    lines.append("Pooling out 1 1 x4 out 0=1 4=1")
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = torch.get_num_threads(), False
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_bf16_storage = False
    with tempfile.TemporaryDirectory() as folder:
        graph, numbers = Path(folder, "net.param"), Path(folder, "net.bin")
        graph.write_text("\n".join(["7767517", f"{len(lines)} {len(lines) + 4}", *lines, ""]))
        numbers.write_bytes(b"".join(weights))
        net.load_param(str(graph))
        net.load_model(str(numbers))

    def embed(image: Tensor) -> Tensor:
        extractor = net.create_extractor()
        extractor.input("x0", ncnn.Mat(image.numpy()).clone())
        return torch.tensor(np.array(extractor.extract("out")[1]))

    return lambda images: torch.stack([embed(image) for image in images])


def dn4_on_faiss(support: Tensor, queries: Tensor) -> Tensor:
    """`support [ways,descriptors,C]` and `queries [Q,P,C]`"""
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    rows = F.normalize(queries, dim=-1).flatten(0, 1).numpy()
    nearest = [faiss.knn(rows, own, 3, faiss.METRIC_INNER_PRODUCT)[0] for own in F.normalize(support, dim=-1).numpy()]
    return torch.tensor(np.stack(nearest)).view(len(support), len(queries), -1).sum(2).T


def epoch(folder: str) -> None:
    """Baseline's recipe on a Conv64F, with a loader's worker for each thread."""
    from torchvision import datasets
    from torchvision import transforms as T

    steps = [T.Resize((96, 96)), T.RandomCrop(84), T.ColorJitter(0.4, 0.4, 0.4), T.RandomHorizontalFlip(), T.ToTensor()]
    images = datasets.ImageFolder(folder, T.Compose([*steps, T.Normalize(0.45, 0.27)]))
    blocks = [nn.Sequential(conv_bn(inputs, 64), nn.ReLU(inplace=True), nn.MaxPool2d(2)) for inputs in (3, 64, 64, 64)]
    network = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(1600, len(images.classes)))
    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=5e-4)
    workers = torch.get_num_threads()
    for batch, labels in torch.utils.data.DataLoader(images, 128, shuffle=True, num_workers=workers, drop_last=True):
        optimizer.zero_grad()
        F.cross_entropy(network(batch), labels).backward()
        optimizer.step()


def easyfsl(folder: str) -> None:
    """600 episodes of prototypes on a ResNet12, with features computed once, as easyfsl's own guide has it."""
    from easyfsl.datasets import FeaturesDataset
    from easyfsl.methods import PrototypicalNetworks
    from easyfsl.samplers import TaskSampler
    from easyfsl.utils import evaluate, predict_embeddings
    from torchvision import datasets
    from torchvision import transforms as T

    images = datasets.ImageFolder(folder, T.Compose([T.Resize((84, 84)), T.ToTensor(), T.Normalize(0.45, 0.27)]))
    loader = torch.utils.data.DataLoader(images, 16)
    features = FeaturesDataset.from_dataframe(predict_embeddings(loader, resnet12().eval(), device="cpu"))
    torch.utils.data.Sampler.__init__ = lambda self, data_source=None: None  # easyfsl 1.5 passes what torch has dropped
    sampler = TaskSampler(features, n_way=5, n_shot=5, n_query=15, n_tasks=600)
    episodes = torch.utils.data.DataLoader(features, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)
    print(evaluate(PrototypicalNetworks(), episodes, device="cpu", use_tqdm=False))


if __name__ == "__main__":
    {"epoch": epoch, "easyfsl": easyfsl}[sys.argv[1]](sys.argv[2])
