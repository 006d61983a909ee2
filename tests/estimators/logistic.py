"""Hard logistic problems, and a reference solver that shares no code with ours."""

import numpy as np
from scipy.special import logsumexp, softmax


def problem(seed, rows=3000, columns=4, classes=2):
    """Normal columns, and labels drawn from a model."""
    rng = np.random.default_rng(seed)
    a = rng.standard_normal((rows, columns))
    scores = a @ rng.standard_normal((columns, classes)) * 1.5 / np.sqrt(columns)
    return rng, a, scores + rng.gumbel(size=scores.shape)


def one_outlier(rng, a, scores):
    a[rng.integers(len(a)), 0] = rng.choice([-1, 1]) * 10.0 ** rng.integers(4, 13)


def outlying_rows(rng, a, scores):
    rows = rng.choice(len(a), 3)
    a[rows] *= 10.0 ** rng.integers(3, 7, (3, 1))
    scores[rows[0]] *= -1


def a_code_for_missing(rng, a, scores):
    rows = rng.random(len(a)) < rng.choice([0.01, 0.1, 0.6])
    a[rows, : rng.integers(1, 3)] = 999_999
    scores[rows, 0] += rng.choice([0, 100])


def heavy_tails(rng, a, scores):
    a /= rng.standard_normal(a.shape) ** 2


def a_rare_class(rng, a, scores):
    lead = scores[:, -1] - scores[:, :-1].max(axis=1)
    scores[:, -1] -= np.sort(lead)[-rng.integers(3, 12)]


def mixed_units(rng, a, scores):
    a += rng.choice([0, 1e3], a.shape[1])
    a *= 10.0 ** rng.integers(-3, 9, a.shape[1])


def start_and_end(rng, a, scores):
    a[:, 0] = 1e5 * rng.standard_normal(len(a))
    a[:, 1] += a[:, 0]


def categories(rng, a, scores):
    a[:, :3] = np.digitize(a[:, 0], [-2.5, 0])[:, None] == np.arange(3)


FLAWS = [
    one_outlier,
    outlying_rows,
    a_code_for_missing,
    heavy_tails,
    a_rare_class,
    mixed_units,
    start_and_end,
    categories,
]


def full(model):
    """With a column for every class."""
    return model if model.shape[1] > 1 else np.column_stack((np.zeros(len(model)), model))


def objective(a, y, model, l2, l1=0.0):
    scores = a @ full(model)[:-1] + full(model)[-1]
    losses = logsumexp(scores - scores[np.arange(len(y)), y, None], axis=1)
    return losses.sum() + (l2 / 2 * model[:-1] ** 2 + l1 * abs(model[:-1])).sum()


def reference(a, y, l2=1.0):
    """The optimum, by hundreds of halved Newton steps. Each is a least-squares problem."""
    classes, centre = y.max() + 1, np.median(a, axis=0)
    kept = slice(1, None) if classes == 2 else slice(None)
    a, chosen = a - centre, y[:, None] == np.arange(classes)
    ones = np.column_stack((a, np.ones(len(a))))
    model = np.zeros((ones.shape[1], classes))[:, kept]
    ridge = np.sqrt(l2) * np.eye(model.size)[: -model.shape[1]]
    for _ in range(400):
        p = np.maximum(softmax(ones @ full(model), axis=1), 1e-300)
        rest = p @ (1 - np.eye(classes))
        factors = np.where(np.eye(classes, dtype=bool), rest[:, None], -p[:, None])
        factors = (np.sqrt(p)[:, :, None] * factors)[:, :, kept]
        matrix = np.einsum("ij,ikl->ikjl", ones, factors).reshape(-1, model.size)
        matrix = np.vstack((matrix, ridge))
        target = np.append(np.where(chosen, rest, -p) / np.sqrt(p), -ridge @ model.ravel())
        norms = np.linalg.norm(matrix, axis=0)
        r = np.linalg.qr(np.vstack((matrix / norms, 1e-8 * np.eye(model.size)))).R
        step = np.linalg.solve(r, np.linalg.solve(r.T, matrix.T @ target / norms)) / norms
        step, before = step.reshape(model.shape), objective(a, y, model, l2)
        while objective(a, y, model + step, l2) > before * (1 + 1e-14):
            step /= 2
        model += step
        moved, scores = ones @ full(step), ones @ full(model)
        if (np.ptp(moved, axis=1) <= 1e-8 * (1 + np.ptp(scores, axis=1))).all():
            break
    model[-1] -= centre @ model[:-1]
    return model
