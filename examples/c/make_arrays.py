"""Writes image.npy, and gray.npy as NumPy computes it."""

import numpy as np

image = np.random.default_rng(0).random((1, 3, 4, 4), dtype=np.float32)
gray = np.einsum("nchw,c->nhw", image, [0.299, 0.587, 0.114])[:, None]
np.save("image.npy", image)
np.save("gray.npy", gray.astype(np.float32))
