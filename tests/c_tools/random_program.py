"""Random chains of ops, for the ways in which fusion, folding and the reuse of buffers can meet.

All values are small whole numbers, so any order of summing gives the same result."""

import math
import random

import jax.numpy as jnp
import numpy as np
from jax import lax

OPS = 100
MOST_ELEMENTS = 300


class Program(random.Random):
    """Each method `op_*` makes a new value from `x`, which has at least one dimension."""

    def numbers(self, shape, low=-4, high=4, dtype=np.float32):
        return np.array(self.choices(range(low, high + 1), k=math.prod(shape)), dtype).reshape(shape)

    def order(self, rank):
        return self.sample(range(rank), rank)

    def each(self, rank, low, high):
        return [self.randint(low, high) for _ in range(rank)]

    def other(self, shape):
        """A constant, or an earlier value in this shape."""
        if self.random() < 0.4:
            return jnp.asarray(self.numbers(shape))
        fitting = [value for value in self.values if value.shape == tuple(shape)]
        return self.choice(fitting) if fitting else jnp.resize(self.choice(self.values), tuple(shape))

    def starts(self, x):
        return list(self.other((x.ndim,)).astype(self.choice([np.int8, np.int32, np.uint32])))

    def op_elementwise(self, x):
        return self.choice([lax.add, lax.sub, lax.max, lax.min])(x, self.other(x.shape))

    def op_select(self, x):
        return lax.select(x > self.other(x.shape), -x, x.astype(np.int16).astype(x.dtype) + 1)

    def op_transpose(self, x):
        return x.transpose(self.order(x.ndim))

    def op_reshape(self, x):
        first = self.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
        return x.reshape(self.choice([(first, -1), (-1, 1, first), (-1,), x.shape[::-1]]))

    def op_reverse(self, x):
        return lax.rev(x, self.order(x.ndim)[:2])

    def op_slice(self, x):
        starts = [self.randint(0, n // 3) for n in x.shape]
        return lax.slice(x, starts, x.shape, self.each(x.ndim, 1, 2))

    def op_broadcast(self, x):
        shape = (*x.shape[:1], self.randint(1, 4), *x.shape[1:])
        spread = lax.broadcast_in_dim(x, shape, (0, *range(2, len(shape))))
        return spread + lax.broadcasted_iota(x.dtype, shape, self.randrange(len(shape)))

    def op_pad(self, x):
        edges = [(self.randint(-1, 2), self.randint(-(n > 1), 1), self.randint(0, 1)) for n in x.shape]
        return lax.pad(x, self.other(()), edges)

    def op_concatenate(self, x):
        return lax.concatenate([x, self.other(x.shape)], self.randrange(x.ndim))

    def op_dynamic_slice(self, x):
        return lax.dynamic_slice(x, self.starts(x), [self.choice([1, n, (n + 1) // 2]) for n in x.shape])

    def op_dynamic_update(self, x):
        return lax.dynamic_update_slice(x, self.other([self.randint(1, n) for n in x.shape]), self.starts(x))

    def op_gather(self, x):
        axis = self.randrange(x.ndim)
        if self.random() < 0.5:
            return jnp.take(x, self.other((2, 2)).astype(int), axis, mode="clip")
        return jnp.take_along_axis(x, self.other(x.shape).astype(int), axis, mode="clip")

    def op_scatter(self, x):
        rows = x.at[self.other((3,)).astype(int)]
        return self.choice([rows.add, rows.max])(self.other((3, *x.shape[1:])), mode="drop")

    def op_reduce(self, x):
        return self.choice([jnp.sum, jnp.max, jnp.argmin])(x, self.randrange(x.ndim)).astype(x.dtype)

    def op_window(self, x):
        sizes, strides, spreads, dilations = (self.each(x.ndim, 1, 2) for _ in range(4))
        edges = [self.each(2, 0, 1) for _ in x.shape]
        start, combine = self.choice([(0.0, lax.add), (-np.inf, lax.max)])
        return lax.reduce_window(x, start, combine, sizes, strides, edges, spreads, dilations).clip(-9, 9)

    def op_sort(self, x):
        return lax.sort((x + 0.5, self.other(x.shape)), self.randrange(x.ndim))[1]

    def op_dot(self, x):
        order = self.order(x.ndim)
        summed, batch = order[: self.randint(0, 2)], order[2 : self.randint(2, 3)]
        shape = [self.choice([1, 3, 5, 17, 35]), *(x.shape[d] for d in summed + batch)]
        paired = range(1, len(shape))
        pairs = ((summed, paired[: len(summed)]), (batch, paired[len(summed) :]))
        return lax.dot_general(x, self.other(shape), pairs) % 7

    def op_convolution(self, x):
        x = x.reshape(x.shape + (1,) * (3 - x.ndim))
        layout, spatial = [self.order(x.ndim) for _ in range(3)], x.ndim - 2
        batch, features = (x.shape[d] for d in layout[0][:2])
        by_batch, by_feature = self.choice([(1, 1), (1, 1), (batch, 1), (1, features), (1, 2 - features % 2)])
        outputs = by_batch * by_feature * self.choice([1, 2, 5])
        extents = [outputs, features // by_feature, *self.each(spatial, 1, 3)]
        kernel = self.other([extents[layout[1].index(d)] for d in range(x.ndim)])
        strides, spreads, dilations = (self.each(spatial, 1, 2) for _ in range(3))
        edges = [(self.randint(-1, 2), self.randint(1, 2)) for _ in strides]
        numbers = lax.ConvDimensionNumbers(*map(tuple, layout))
        arguments = strides, edges, spreads, dilations, numbers, by_feature, by_batch
        return lax.conv_general_dilated(x, kernel, *arguments) % 7

    def op_loop(self, x):
        outer, steps = self.other(x.shape), self.other(()).astype(int) % 4
        pair = lax.fori_loop(0, steps, lambda _, pair: (pair[1], jnp.flip(pair[0]) - outer), (x, outer))
        return self.choice(pair)

    def op_branch(self, x):
        outer = self.other(x.shape)
        return lax.switch(self.other(()).astype(int), [lambda: x, lambda: outer, lambda: jnp.flip(x) + outer])

    def run(self, inputs):
        ops = [getattr(self, name) for name in dir(self) if name.startswith("op_")]
        self.values, unread = [*inputs, jnp.asarray(self.numbers((3, 2, 4)))], {}
        for _ in range(OPS):
            x = self.choice(self.values[-2:] if self.random() < 0.7 else self.values)
            made = self.choice(ops)(x if x.ndim else x[None])
            unread.pop(id(x), None)
            unread[id(made)] = made
            if 0 < made.size <= MOST_ELEMENTS and made.ndim <= 5:
                self.values.append(made)
        return [value.ravel()[:2000] if value.size > 2000 else value for value in unread.values()]


def random_program(seed):
    program = Program(seed)
    inputs = [program.numbers(shape) for shape in [(2, 3, 4, 5), (6, 4, 5), (7, 6)]]
    return lambda *values: program.run(values), inputs
