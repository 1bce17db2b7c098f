"""Models in JAX. Each takes a random generator, and gives a function with its inputs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def weights(rng, *shape):
    return normal(rng, *shape) / np.float32(np.sqrt(np.prod(shape[:-1])))


def conv(x, kernel, stride=1, **more):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layout, **more)


def max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def mlp(rng):
    def forward(x):
        x = nn.relu(x @ weights(rng, 100, 70) + normal(rng, 70))
        x = nn.silu(x @ weights(rng, 70, 33) + normal(rng, 33))
        scores = x @ weights(rng, 33, 10)
        return scores, nn.log_softmax(scores), jnp.argmax(scores, axis=1)

    return forward, [normal(rng, 5, 100)]


def cnn(rng):
    def forward(x):
        x = conv(x, weights(rng, 5, 5, 3, 16), stride=2)
        x = max_pool(nn.relu((x - normal(rng, 16)) * lax.rsqrt(normal(rng, 16) ** 2 + 0.5)))
        x = x + nn.relu6(conv(x, weights(rng, 3, 3, 1, 16), feature_group_count=16))
        x = nn.hard_swish(conv(x, weights(rng, 3, 3, 8, 40), feature_group_count=2, rhs_dilation=(2, 1)))
        x = lax.conv_transpose(x, weights(rng, 2, 2, 40, 3), (2, 2), "VALID")
        return x, x.mean((1, 2)) @ weights(rng, 3, 10)

    return forward, [normal(rng, 2, 29, 32, 3)]


def small_cnn(rng):
    def forward(x):
        x = max_pool(nn.relu(conv(x, weights(rng, 3, 3, 1, 4)) + normal(rng, 4)))
        x = jnp.tanh(conv(x, weights(rng, 3, 3, 4, 8), stride=2))
        return nn.softmax(x.reshape(1, -1) @ weights(rng, 72, 5))

    return forward, [normal(rng, 1, 12, 12, 1)]


def transformer(rng):
    length, width, heads = 12, 64, 4

    def norm(x):
        return nn.standardize(x) * normal(rng, width) + normal(rng, width)

    def forward(tokens):
        x = jnp.asarray(normal(rng, 50, width))[tokens]
        mixed = (norm(x) @ weights(rng, width, 3 * width)).reshape(2, length, 3 * heads, -1)
        attended = nn.dot_product_attention(*jnp.split(mixed, 3, axis=2), is_causal=True)
        x = x + attended.reshape(x.shape) @ weights(rng, width, width)
        hidden = nn.gelu(norm(x) @ weights(rng, width, 4 * width), approximate=False)
        return x + hidden @ weights(rng, 4 * width, width)

    return forward, [rng.integers(0, 50, (2, length), np.int32)]


def gradient(rng):
    def loss(kernel, x):
        return jnp.sum(max_pool(jnp.tanh(conv(x, kernel, stride=2, feature_group_count=2))) ** 2)

    return jax.value_and_grad(loss, (0, 1)), [weights(rng, 3, 3, 2, 8), normal(rng, 2, 8, 8, 4)]


def recurrent(rng):
    mixing = weights(rng, 8, 8)

    def step(state, x):
        state = lax.cond(x[0] > 0, jnp.tanh, nn.sigmoid, state @ mixing + x)
        return state, lax.switch(jnp.argmax(x[:3]), [jnp.cumsum, jnp.sort, jnp.flip], state)

    return lambda xs: lax.scan(step, jnp.zeros(8), xs), [normal(rng, 20, 8)]


def sampler(rng):
    def draw(scores, seed):
        best, places = lax.top_k(scores, 5)
        key = jax.random.key(seed)
        return places, jax.random.categorical(key, best), jax.random.normal(key, (7,))

    return draw, [normal(rng, 6, 40), np.uint32(3)]


def hard_values(rng):
    sizes = np.array([0, 1e-20, 1e-4, 0.3, 0.5, 0.999, 1, 1.5, 2, 2.5, 7, 20, 80, 200, 1e5, 1e15, np.inf])
    return np.concatenate([sizes, -sizes, [np.nan], 3 * normal(rng, 13)]).astype(np.float32)


def functions(rng):
    names = "exp expm1 log log1p logistic tanh sqrt rsqrt cbrt sin cos tan erf erfc floor ceil round"
    return lambda x: [getattr(lax, name)(x) for name in names.split()], [hard_values(rng)]


def more_functions(rng):
    def apply(x):
        names = "asin acos atan sinh cosh asinh acosh atanh erf_inv"
        pairs = jnp.meshgrid(x[:35], x[:35])
        binary = [function(*pairs) for function in (lax.pow, lax.atan2, lax.rem)]
        return [getattr(lax, name)(x) for name in names.split()] + binary

    return apply, [hard_values(rng)]
