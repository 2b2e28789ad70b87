"""The verbs and their options. Jobs are imported only when run, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import fsl_fast
from fsl_fast.common.errors import InputError
from fsl_fast.common.options import checked, parse_pairs

app = typer.Typer(
    help="Cross-domain few-shot image classification.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

METHODS = (
    "baseline, baseline++, rfs (the default), maml, anil, boil, mtl, protonet, dn4, can, mct, tmhfs, matchingnet, "
    "relationnet, tpn or ldp-net. Episodic ones take --set fwt=true and --set ata=true."
)
BACKBONES = (
    "conv64f, resnet10, resnet12, resnet12-mct, resnet18 (the papers' form, with a stride-1 stem) or timm/NAME "
    "(pretrained; timm/resnet18 is ImageNet's form). Options follow a colon: resnet12:dropout=0."
)
PROJECTORS = "none (the default), fc, fc-bn, fc-relu, fc-bn-fc, fc-relu-fc, fc-bn-relu or full."
HEADS = (
    "prototype, logistic, ridge, mix-ridge, linear, cosine, dn4, mct, can, meta-linear, tuned, matching, relation, "
    "tpn, ldp, rdc, simpleshot, frn, bd-cspn, laplacianshot, tim, alpha-tim, pt-map or transductive-mix-ridge. "
    "Options follow a colon: mct:passes=1."
)
MODEL = (
    "timm/NAME (pretrained, as in timm/resnet18.a1_in1k), or a run or checkpoint of `train` (as the papers' resnet18 "
    "needs); by default timm/vit_small_patch14_dinov2.lvd142m."
)
ADAPTERS = "none, finetune, maml or batch-statistics; by default the model's own. With options: finetune:epochs=10."

Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ...; by default the GPU where there is one.")]
ImageSize = Annotated[int | None, Option(min=1, help="The side, in pixels, at which the network sees an image.")]
Classes = Annotated[str | None, Option(help="table-a1, or a text file that names one class a line.")]
BitDepth = Annotated[int | None, Option(help="The bits in use in 16-bit files, such as 12.")]
SkipUnreadable = Annotated[bool, Option("--skip-unreadable", help="List unreadable images and go on without them.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what --out holds.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fsl-fast {fsl_fast.__version__}")
        raise typer.Exit


@app.callback()
def common(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass  # it only declares the options that come before a verb


def _show(rows: list[dict[str, Any]]) -> None:
    from fsl_fast.reports.terminal import print_results

    print_results(rows)


@app.command()
def demo(
    out: Annotated[Path | None, Option(help="Keep the images, runs and results in this folder.")] = None,
    device: Device = None,
) -> None:
    """Train with and without the projector, evaluate on another domain, and print the table. No download."""
    _show(fsl_fast.demo(out, device=device))


@app.command()
def fit(
    images: Annotated[
        Path, Argument(metavar="DIR", help="A folder with a folder for each class, or a path,label table.")
    ],
    out: Annotated[Path, Option(help="The classifier to write, as in defects.safetensors.")],
    model: Annotated[str | None, Option(help=MODEL)] = None,
    head: Annotated[str | None, Option(help=f"By default mix-ridge; or {HEADS}")] = None,
    image_size: ImageSize = None,
    adapter: Annotated[str | None, Option(help="finetune trains the whole network on the images first.")] = None,
    views: Annotated[str | None, Option(help="Augmented views to fine-tune on: standard, chestx or S,SRJH.")] = None,
    folds: Annotated[int, Option(help="With an adapter: the further runs that the estimate takes; 0 for none.")] = 5,
    seed: int = 0,
    bit_depth: BitDepth = None,
    skip_unreadable: SkipUnreadable = False,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Make a classifier from a few labelled images a class, and estimate its accuracy."""
    fitted = fsl_fast.fit(**{name: value for name, value in locals().items() if value is not None})
    from fsl_fast.classifier.summary import describe

    print(describe(fitted.classifier_))


@app.command()
def predict(
    file: Annotated[Path, Argument(help="A fitted classifier, or its ONNX export.")],
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, or folders of them.")],
    out: Annotated[Path | None, Option(help="The CSV table to write; by default it is printed.")] = None,
    transductive: Annotated[bool, Option("--transductive", help="Let the images inform each other.")] = False,
    balanced: Annotated[bool, Option("--balanced", help="Declare that they hold as many of each class.")] = False,
    bit_depth: BitDepth = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Label new images. Those that cannot be read are named once the others are labelled, with exit status 2."""
    options = dict(locals())
    from fsl_fast.classifier.prediction import print_predictions

    print_predictions(**options)


@app.command()
def export(
    file: Annotated[str, Argument(help="A fitted classifier; or a run folder, a checkpoint or timm/NAME.")],
    out: Annotated[Path, Option(help="The ONNX file to write.")],
    episode: Annotated[bool, Option("--episode", help="Of a run: an episode graph, not an embedder.")] = False,
    head: Annotated[str | None, Option(help="Of a run: an episode graph with this head, not its own.")] = None,
    image_size: ImageSize = None,
    fixed_size: Annotated[
        bool, Option("--fixed-size", help="A plain graph for images already at size, without control flow.")
    ] = False,
    int8: Annotated[bool, Option("--int8", help="Quantise, if it keeps 98% of the labels. Needs --images.")] = False,
    images: Annotated[
        Path | None, Option(help="Images to check on; by default those of the fit. For --int8, others than those.")
    ] = None,
    bit_depth: BitDepth = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one ONNX file, with resizing inside, once it has been checked in onnxruntime against PyTorch."""
    exported = fsl_fast.export(**locals())
    from fsl_fast.deploy.summary import describe

    print(describe(exported))


@app.command()
def train(
    data: Annotated[Path, Option(help="A folder with train/ and val/, or the training set itself.")],
    out: Annotated[Path, Option(help="The run folder.")],
    method: Annotated[str | None, Option(help=METHODS)] = None,
    backbone: Annotated[str | None, Option(help=BACKBONES)] = None,
    projector: Annotated[str | None, Option(help=PROJECTORS)] = None,
    epochs: int | None = None,
    steps: Annotated[int | None, Option(help="The run's whole length, in steps.")] = None,
    way: int | None = None,
    shot: int | None = None,
    image_size: ImageSize = None,
    init: Annotated[Path | None, Option(help="Start from this run's backbone.")] = None,
    teacher: Annotated[Path | None, Option(help="For rfs: distil from this run.")] = None,
    seed: int | None = None,
    changes: Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any setting: lr=0.05.")] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings, which options override.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    overwrite: Overwrite = False,
    classes: Classes = None,
    bit_depth: BitDepth = None,
    skip_unreadable: SkipUnreadable = False,
    device: Device = None,
) -> None:
    """Train a backbone on a source. What is not set follows the method's published recipe."""
    options = {name: value for name, value in locals().items() if value is not None and value is not False}
    settings: dict[str, Any] = parse_pairs(options.pop("changes", []))
    for name in settings.keys() & {"data", "out"}:
        raise InputError(f"--{name} is given already: leave out --set {name}={settings[name]}.")
    for name in settings.keys() & {"resume", "overwrite", "skip_unreadable"}:
        settings[name] = checked(name, settings[name], bool)
    fsl_fast.train(**{**settings, **options})


@app.command("eval")
def evaluate(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="A run folder, a checkpoint, or timm/NAME.")],
    data: Annotated[list[Path], Option(help="Class folders, a public dataset, or a path,label table.")],
    out: Annotated[Path, Option(help="The results folder. What it holds is kept, and continued.")],
    head: Annotated[list[str] | None, Option(help=f"By default the model's own; or {HEADS}")] = None,
    adapter: Annotated[list[str] | None, Option(help=ADAPTERS)] = None,
    views: Annotated[list[str] | None, Option(help="none, standard, chestx, or a list such as S,SRJH,CJ.")] = None,
    way: int = 5,
    shot: list[int] = [5],  # noqa: B006 (typer reads the default, and nothing changes it)
    query: int = 15,
    imbalance: Annotated[
        float | None,
        Option(metavar="ALPHA", help="Query proportions from a Dirichlet distribution: 2 is usual; 0 is one class."),
    ] = None,
    episodes: int = 600,
    image_size: ImageSize = None,
    seed: int = 0,
    classes: Classes = None,
    bit_depth: BitDepth = None,
    skip_unreadable: SkipUnreadable = False,
    precision: Annotated[str, Option(help="bfloat16 embeds faster where the hardware has it.")] = "float32",
    device: Device = None,
) -> None:
    """Evaluate every combination on shared episodes. --data, --head, --adapter, --views and --shot may repeat."""
    _show(fsl_fast.evaluate(**locals()))


@app.command()
def download(
    name: Annotated[str, Argument(help="A public dataset, such as eurosat.")],
    out: Annotated[Path, Option(help="The folder to download into.")],
) -> None:
    """Fetch a public dataset through torchvision, and print the path to give as --data."""
    print(fsl_fast.download(name, out))


@app.command()
def import_weights(
    file: Annotated[Path, Argument(help="LibFewShot's emb_func_best.pth or model_best.pth.")],
    out: Annotated[Path, Option(help="The checkpoint to write.")],
    backbone: Annotated[str | None, Option(help="What weights cannot show: conv64f:slope=0.2,pools=3.")] = None,
    image_size: Annotated[int, Option(help="The size that it was trained at.")] = 84,
    test_resize: Annotated[
        int | None, Option(help="Resize to this before the centre crop. By default LibFewShot's: 96 for a size of 84.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn a Conv64F, ResNet12 or ResNet18 trained in LibFewShot into a checkpoint."""
    print(fsl_fast.import_weights(**locals()))


@app.command()
def doctor() -> None:
    """Show what is built and active here, and check each kernel against its reference."""
    raise typer.Exit(0 if fsl_fast.doctor().ok else 1)
