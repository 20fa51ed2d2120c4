"""The paper's equations in float64 NumPy, for one case at a time, with descriptors as columns as the paper has them."""

import math

import numpy as np
from scipy.signal import correlate2d
from scipy.special import expit, softmax


def backbone(weights, frames, train):
    """Convolution, BatchNorm, ReLU and pooling in the textbook order. Returns features and new running statistics."""
    maps, statistics = frames[:, None], {}
    for number in range(1, 7):
        layer, running = (weights[kind]["backbone"][f"conv{number}"] for kind in ("params", "batch_stats"))
        filters = layer["kernel"].transpose(3, 2, 0, 1)
        maps = np.array([[sum(map(_same_size, frame, taps)) for taps in filters] for frame in maps])
        by_channel = maps.swapaxes(0, 1).reshape(len(filters), -1)
        mean, variance = (by_channel.mean(1), by_channel.var(1)) if train else (running["mean"], running["var"])
        statistics[f"conv{number}"] = {
            "mean": 0.9 * running["mean"] + 0.1 * by_channel.mean(1),
            "var": 0.9 * running["var"] + 0.1 * by_channel.var(1, ddof=1),
        }
        normal = (maps.T.swapaxes(2, 3) - mean) / np.sqrt(variance + 1e-5) * layer["scale"] + layer["bias"]
        maps = np.maximum(normal, 0).swapaxes(2, 3).T
        if number in (2, 4):
            height, width = (length // 2 * 2 for length in maps.shape[2:])
            maps = np.max([maps[:, :, i:height:2, j:width:2] for i in (0, 1) for j in (0, 1)], axis=0)

    def span(index, level, length):
        return slice(math.floor(index * length / level), math.ceil((index + 1) * length / level))

    bins = [
        maps[:, :, span(i, level, maps.shape[2]), span(j, level, maps.shape[3])].max(axis=(2, 3))
        for level in (4, 2, 1)
        for i in range(level)
        for j in range(level)
    ]
    return np.concatenate(bins, axis=1), statistics


def _same_size(image, taps):
    return correlate2d(np.pad(image, 1), taps, mode="valid")


def linear(layer, columns):
    return ((layer["kernel"].T @ columns).T + layer.get("bias", 0)).T


def project(layer, columns):
    values = linear(layer["linear"], columns)
    normal = (values - values.mean(axis=0)) / np.sqrt(values.var(axis=0) + 1e-5)
    return layer["norm"]["scale"][:, None] * normal + layer["norm"]["bias"][:, None]


def nlta(params, G):
    U, V, P, H = (params["attend"][name] for name in "UVPH")
    frames = range(G.shape[1])
    queries, keys, values = project(U, G), project(V, G), project(P, G)
    c = np.array([softmax([queries[:, t] @ keys[:, i] for i in frames]) for t in frames])  # Eq. 1
    gathered = np.stack([sum(c[t, i] * values[:, i] for i in frames) for t in frames], axis=1)
    return (G + project(H, gathered)).mean(axis=1), c  # Eq. 2-3


def lgta(params, G, o1, D):
    """Gathers the D frames, where ours masks."""
    U, V, P, H = (params["attend"][name] for name in "UVPH")
    A = softmax(linear(params["F"], o1) @ G)  # Eq. 4-5
    chosen = np.sort(np.argsort(-A, kind="stable")[:D])
    L = G[:, chosen]
    C = softmax(project(U, L).T @ project(V, G), axis=1)  # Eq. 6
    Q = L + project(H, project(P, G) @ C.T)  # Eq. 7
    return Q @ np.ones(D) / D, A, chosen, C  # Eq. 8


def gru(params, x, h):
    z = expit(linear(params["Wz"], x) + linear(params["Uz"], h))  # Eq. 9
    r = expit(linear(params["Wr"], x) + linear(params["Ur"], h))  # Eq. 10
    o = np.tanh(linear(params["Wo"], x) + linear(params["Uo"], r * h))  # Eq. 11
    return o, (1 - z) * h + z * o  # Eq. 12


def heads(params, features, size, D):
    """From one case's pyramid features to its group and label probabilities."""
    G = linear(params["descriptor"], features.T) + linear(params["size"], size)[:, None]
    o1, h1 = gru(params["gru"], nlta(params["nlta"], G)[0], np.zeros(len(G)))
    o2, _ = gru(params["gru"], lgta(params["lgta"], G, o1, D)[0], h1)
    return softmax(linear(params["group_head"], o1)), softmax(linear(params["label_head"], o2))
