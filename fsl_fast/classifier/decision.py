"""Features -> probabilities and novelty, as a module, for `predict` in PyTorch and for the ONNX graph alike."""

from __future__ import annotations

from torch import Tensor, nn

from fsl_fast.classifier.file import Classifier, vectors_of
from fsl_fast.heads.base import Features
from fsl_fast.runtime.decision import Verdict


class Decision(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.head, self.fitted, support = classifier.model.head, classifier.fitted, classifier.support
        self.verdict = Verdict(classifier.calibration, vectors_of(self.head, support.features), support.labels)

    def forward(self, features: Features) -> tuple[Tensor, Tensor]:
        return self.weigh(self.head.score(self.fitted, features[: len(self.head.needs)]), features)

    def weigh(self, scores: Tensor, features: Features) -> tuple[Tensor, Tensor]:
        return self.verdict(scores, vectors_of(self.head, features))
