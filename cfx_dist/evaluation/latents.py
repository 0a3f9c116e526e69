"""The thesis' measures of a latent space (Martinsson, 2026), as plain functions. Latents are [N, L]."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import orth
from scipy.stats import entropy
from sklearn.linear_model import LinearRegression

from cfx_dist.evaluation.metrics import r_squared


def _centred(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64) - values.mean(0, dtype=np.float64)


def latent_correlation(latents: np.ndarray, conditions: np.ndarray) -> float:
    """3.2.2: the squared correlation of each latent variable with each of `conditions` [N, E], averaged."""
    first, second = (
        part / np.linalg.norm(part, axis=0).clip(min=1e-30) for part in map(_centred, (latents, conditions))
    )
    return float(np.square(first.T @ second).mean())


def conditional_accuracy(train: tuple[np.ndarray, np.ndarray], test: tuple[np.ndarray, np.ndarray]) -> float:
    """3.2.2: the R² on `test` of a linear map from latents to conditions, fitted on `train`. Each is such a pair."""
    fitted = LinearRegression().fit(*(part.astype(np.float64) for part in train))
    return r_squared(test[1], fitted.predict(test[0]))


def mean_canonical_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """B.1: 1 when one set of latents is a linear map of the other. A dimension that does not vary counts as 0."""
    bases = [orth(_centred(latents), rcond=1e-6) for latents in (first, second)]
    return float(np.linalg.svd(bases[0].T @ bases[1], compute_uv=False).sum() / min(first.shape[1], second.shape[1]))


def importances(codes: Sequence[np.ndarray], factors: np.ndarray) -> np.ndarray:
    """[groups, F]: how much a random forest relies on each group in `codes`, for each of `factors` [N, F]."""
    from sklearn.ensemble import RandomForestRegressor

    forests = [RandomForestRegressor(10, random_state=0).fit(np.hstack(codes), factor) for factor in factors.T]
    starts = np.cumsum([0, *(code.shape[1] for code in codes[:-1])])
    return np.add.reduceat(np.stack([forest.feature_importances_ for forest in forests], 1), starts)


def disentanglement(importance: np.ndarray) -> np.ndarray:
    """B.2 (Eastwood and Williams, 2018), for each code: 1 if it serves one factor, and 0 if it serves all alike."""
    return 1 - entropy(importance, axis=1, base=importance.shape[1])


def completeness(importance: np.ndarray) -> np.ndarray:
    """B.2, for each factor: 1 if one code holds it, and 0 if all hold it alike."""
    return disentanglement(importance.T)
