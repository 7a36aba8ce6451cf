"""Random arguments for views of `x`, a tensor or a layout. Most are valid, and some are not."""

import math

FORMATS = ["contiguous_format", "channels_last", "channels_last_3d", "preserve_format"]


def sizes(rng, rank=None):
    rank = rng.randrange(6) if rank is None else rank
    return tuple(rng.choices([0, 1, 2, 3, 4], weights=[1, 6, 6, 3, 3], k=rank))


def dim(rng, x):
    rank = x.ndim or 1
    return rng.randrange(-rank, rank) if rng.random() < 0.95 else rng.choice([-rank - 1, rank])


def dims(rng, x, length):
    if length <= x.ndim and rng.random() < 0.7:
        return tuple(rng.sample(range(x.ndim), length))
    return tuple(dim(rng, x) for _ in range(length))


def factors(rng, numel):
    shape = []
    for size in sizes(rng):
        if size and numel % size == 0:
            shape.append(size)
            numel //= size
    shape.insert(rng.randint(0, len(shape)), rng.choice([numel, numel, -1, -1, 0, 2]))
    return tuple(shape)


def unflattening(rng, x):
    split = dim(rng, x)
    return split, factors(rng, x.shape[split % x.ndim] if x.shape else 1)


def moving(rng, x):
    length = rng.randrange(3)
    return dims(rng, x, length), dims(rng, x, length)


def expanding(rng, x):
    kept = (rng.choice([size, size, -1, 0, 3] if size < 2 else [size, -1]) for size in x.shape)
    return ((*sizes(rng, rng.randrange(3)), *kept),)


VIEW_ARGUMENTS = {
    "view": lambda rng, x: (factors(rng, math.prod(x.shape)),),
    "unflatten": unflattening,
    "squeeze": lambda rng, x: (dims(rng, x, rng.randrange(3)),),
    "unsqueeze": lambda rng, x: (rng.randint(-x.ndim - 2, x.ndim + 1),),
    "permute": lambda rng, x: (dims(rng, x, x.ndim + (rng.random() < 0.1)),),
    "transpose": lambda rng, x: dims(rng, x, 2),
    "t": lambda rng, x: (),
    "movedim": moving,
    "expand": expanding,
    "narrow": lambda rng, x: (dim(rng, x), rng.randint(-3, 3), rng.randint(-1, 3)),
    "select": lambda rng, x: (dim(rng, x), rng.randint(-3, 3)),
    "diagonal": lambda rng, x: (rng.randint(-3, 3), *dims(rng, x, 2)),
    "unfold": lambda rng, x: (dim(rng, x), rng.randint(-1, 3), rng.randint(0, 3)),
}


def basic_index(rng, x):
    bounds = [None, None, None, -9, -2, -1, 0, 1, 2, 9]
    slices = [slice(*rng.choices(bounds, k=2), rng.choice([None, 1, 2, 5])) for _ in range(4)]
    index = tuple(rng.choices([None, ..., 0, -1, 2, *slices], k=rng.randrange(x.ndim + 2)))
    if index.count(...) > 1:  # PyTorch then lets some slices past the last dimension through
        return tuple(item for item in index if not isinstance(item, slice))
    return index
