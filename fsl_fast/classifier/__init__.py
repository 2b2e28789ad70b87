"""`fit` and `predict`: a classifier from a few labelled images, with its calibration, its estimate and its file."""
