"""Reference pseudo-label threshold of one class, from a scikit-learn fit."""

import numpy as np
from sklearn.mixture import GaussianMixture


def reference_threshold(queue, policy="high"):
    scores = queue[queue != 0].double().numpy()[:, None]
    if len(scores) < 4:
        return 0.0
    initialization = {"weights_init": [0.5, 0.5], "means_init": [[scores.min()], [scores.max()]]}
    mixture = GaussianMixture(2, precisions_init=np.ones((2, 1, 1)), **initialization).fit(scores)
    positive_scores = scores[mixture.predict(scores) == 1]
    if not len(positive_scores):
        return 0.0
    return (
        positive_scores[mixture.score_samples(positive_scores).argmax()] if policy == "high" else positive_scores.min()
    ).item()
