import pytest

from fsl_fast.cli.wording import with_flags


@pytest.mark.parametrize(
    ("python", "flags"),
    [
        ("Lower `image_size`.", "Lower --image-size."),
        ("Add `adapter='finetune:lr=0.1'` or `overwrite=True`.", "Add --adapter finetune:lr=0.1 or --overwrite."),
        ("Try `lr=0.01` or `analyze.shot=5`.", "Try --set lr=0.01 or --set analyze.shot=5."),
        (
            "`fit` and `fsl-fast train` stay, as does image_size.",
            "`fit` and `fsl-fast train` stay, as does image_size.",
        ),
    ],
)
def test_options_are_shown_as_flags(python, flags):
    assert with_flags(python) == flags
