"""Seeded small models like real ones: chains of blocks on sequences, on a cache or on images.

In the blocks, `r` is the seed's generator, `s` the block's module, and `d` or `c` its width.
"""

import random

import torch
from torch import nn
from torch.nn import functional

DTYPES = torch.float32, torch.bfloat16, torch.float32, torch.float16
CACHE = 400  # rows of a static cache


class Step(nn.Module):
    """One block: a function of itself, the tensor and the call's other inputs."""

    def __init__(self, text, function, **parts):
        super().__init__()
        self.text, self.function = text, function
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, x, more):
        return self.function(self, x, more)


class Chain(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = nn.ModuleList(steps)

    def forward(self, x, more):
        more = dict(more, results=[])
        for step in self.steps:
            x = step(x, more)
        return x, *more["results"]


def one_of(r, name, table, **parts):
    key = r.choice(sorted(table))
    return Step(f"{name}:{key}", table[key], **parts)


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / shape[0] ** 0.5)


# Blocks on [batch, length, width]. Each returns its step and the new width.


def linear(r, d):
    n = r.choice([1, 3, 8, 12, 16, 17, 24, 40])
    table = {
        "plain": lambda s, x, _: s.f(x),
        "gelu": lambda s, x, _: functional.gelu(s.f(x)),
        "rows": lambda s, x, _: s.f(x.flatten(0, 1)).relu().view(*x.shape[:2], -1),
        "einsum": lambda s, x, _: torch.einsum("btd,nd->btn", x, s.f.weight),
        "left": lambda s, x, _: (s.f.weight @ x.mT).mT,
        "lora": lambda s, x, _: s.f(x) + 0.5 * (x @ s.a @ s.b),
        "gated": lambda s, x, _: (
            functional.silu(s.f(x)) * (x @ s.a).sum(-1, keepdim=True).sigmoid()
        ),
    }
    return one_of(
        r, f"linear{n}", table, f=nn.Linear(d, n, r.random() < 0.6), a=weight(d, 2), b=weight(2, n)
    ), n


def mlp(r, d):
    def swiglu(s, x, _):
        a, b = s.up(x).chunk(2, -1)
        return x + s.down(functional.silu(a) * b)

    def experts(s, x, _):
        each = torch.einsum("btd,edn->bten", x, s.experts)
        return (each * (x @ s.gate).softmax(-1)[..., None]).sum(2)

    n = r.choice([5, 8, 20])
    table = {
        "swiglu": swiglu,
        "experts": experts,
        "interleaved": lambda s, x, _: s.down(s.up(x)[..., ::2] * s.up(x)[..., 1::2].tanh()),
        "glu": lambda s, x, _: x + s.down(functional.glu(s.up(x))),
    }
    parts = {
        "up": nn.Linear(d, 2 * n),
        "down": nn.Linear(n, d),
        "experts": weight(3, d, d),
        "gate": weight(d, 3),
    }
    return one_of(r, f"mlp{n}", table, **parts), d


def norm(r, d):
    table = {
        "layer": lambda s, x, _: functional.layer_norm(x, (d,), s.w, s.w, 0.1),
        "rms": lambda s, x, _: (
            s.w * (x.float() * (x.float().pow(2).mean(-1, True) + 0.1).rsqrt()).to(x.dtype)
        ),
        "unit": lambda s, x, _: functional.normalize(x, dim=-1, eps=0.1),
        "over-time": lambda s, x, _: (x - x.mean(1, True)) / (x.var(1, False, True) + 0.1).sqrt(),
        "softmax-time": lambda s, x, _: x.softmax(1) + x,
        "log-softmax": lambda s, x, _: x.log_softmax(-1),
        "max-time": lambda s, x, _: x - x.amax(1, True),
        "running-mean": lambda s, x, _: x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None],
        "logsumexp": lambda s, x, _: x - x.logsumexp(1, True),
    }
    return one_of(r, "norm", table, w=nn.Parameter(torch.randn(d))), d


def rearrange(r, d):
    def written(s, x, _):
        y = x.clone()
        y[:, 1:, : (d + 1) // 2] = x[:, :-1, : (d + 1) // 2]
        y[:, 0] += 1
        return y

    table = {
        "shift": lambda s, x, _: functional.pad(x, (0, 0, 1, 0))[:, :-1] + x,
        "class-token": lambda s, x, _: torch.cat([s.w.expand(x.shape[0], 1, d), x], 1),
        "twice": lambda s, x, _: torch.cat([x, x.flip(1)], 1),
        "every-other": lambda s, x, _: x[:, ::2],
        "last": lambda s, x, _: x[:, -1:],
        "first": lambda s, x, _: x[:, :1] + x.mean(1, True),
        "roll": lambda s, x, _: x.roll(1, 1) * x,
        "repeat": lambda s, x, _: x.repeat_interleave(2, 1),
        "positions": lambda s, x, _: x + s.places[torch.arange(x.shape[1]) % 50],
        "rotate": lambda s, x, _: torch.cat([-x[..., d // 2 :], x[..., : d // 2]], -1) + x,
        "gram": lambda s, x, _: x @ (x.mT @ x).tanh() / d,
        "across-batch": lambda s, x, _: (
            (x[:, 0] @ x[:, -1].T).softmax(-1).matmul(x[:, 0])[:, None] + x
        ),
        "vector": lambda s, x, _: (x @ s.w).softmax(1)[:, None] @ x,
        "written": written,
    }
    return one_of(r, "move", table, w=weight(d), places=weight(50, d)), d


def convolution_1d(r, d):
    k, stride, dilation = r.choice([1, 2, 3, 4, 5]), r.choice([1, 1, 2, 3]), r.choice([1, 1, 2])
    groups = r.choice([1, 1, d, 2 - d % 2])
    n, reach = groups * r.choice([1, 2] if groups > 2 else [3, 8, 9]), (k - 1) * dilation
    table = {
        "causal": lambda s, x, _: s.f(functional.pad(x.mT, (reach, 0))).mT,
        "padded": lambda s, x, _: (
            functional.conv1d(
                x.mT, s.f.weight, s.f.bias, stride, (reach + 1) // 2, dilation, groups
            ).mT
        ),
        "cut": lambda s, x, _: (
            functional.conv1d(x.mT, s.f.weight, None, 1, reach, dilation, groups)[
                ..., : x.shape[1]
            ].mT
        ),
        "transposed": lambda s, x, _: s.t(x.mT).mT,
    }
    parts = {
        "f": nn.Conv1d(d, n, k, stride, 0, dilation, groups),
        "t": nn.ConvTranspose1d(d, n, k, stride, groups=groups),
    }
    return one_of(r, f"conv1d({n},k{k},s{stride},d{dilation},g{groups})", table, **parts), n


def attention(r, d, cache=None):
    (heads, shared), width = r.choice([(1, 1), (2, 2), (4, 2), (3, 1)]), r.choice([2, 4, 6, 8, 16])
    kind, is_fused, rope = (
        r.choice(["none", "causal", "window", "alibi", "padding"]),
        r.random() < 0.6,
        r.random() < 0.4,
    )
    source = cache or r.choice(["self", "self", "cross"])

    def run(s, x, more):
        b, t, _ = x.shape
        q, k, v = s.qkv(x).view(b, t, -1, width).transpose(1, 2).split([heads, shared, shared], 1)
        rows = torch.arange(t)
        if rope:
            angle = (rows[:, None] * s.frequencies.float()).repeat(1, 2)
            cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
            q, k = (
                y * cos + torch.cat([-y[..., width // 2 :], y[..., : width // 2]], -1) * sin
                for y in (q, k)
            )
        if source in ("cross", "grown"):
            past = s.kv(more["memory"]).unflatten(-1, (-1, width)).transpose(1, 2).chunk(2, 1)
            k, v = (
                past
                if source == "cross"
                else (torch.cat(pair, 2) for pair in zip(past, (k, v), strict=False))
            )
            rows = rows + past[0].shape[2] * (source == "grown")
            more["results"] += [k] * (source == "grown")
        elif source != "self":
            rows = rows + more["start"]
            if source == "copied":
                s.keys.index_copy_(2, rows, k), s.values.index_copy_(2, rows, v)
            else:
                s.keys[:, :, rows], s.values[:, :, rows] = k, v
            k, v = s.keys, s.values
        gap = rows[:, None] - torch.arange(k.shape[2])
        mask = {
            "none": lambda: None,
            "causal": lambda: gap >= 0,
            "window": lambda: ((gap >= 0) & (gap < 3)) | (gap == rows[:, None]),
            "alibi": lambda: (-gap.abs() * s.slopes.float()[:, None, None]).to(x.dtype),
            "padding": lambda: (torch.arange(k.shape[2]) < more["lengths"][:, None])[:, None, None],
        }[kind]()
        if is_fused:
            is_causal = kind == "causal" and source == "self"
            y = functional.scaled_dot_product_attention(
                q, k, v, None if is_causal else mask, is_causal=is_causal, enable_gqa=heads > shared
            )
        else:
            k, v = (
                y[:, :, None].expand(-1, -1, heads // shared, -1, -1).flatten(1, 2) for y in (k, v)
            )
            scores = q @ k.mT / width**0.5
            if mask is not None:
                scores = (
                    scores + mask
                    if kind == "alibi"
                    else scores.masked_fill(~mask, torch.finfo(x.dtype).min)
                )
            y = scores.float().softmax(-1).to(x.dtype) @ v
        return x + s.out(y.transpose(1, 2).reshape(b, t, -1))

    parts = {
        "qkv": nn.Linear(d, (heads + 2 * shared) * width),
        "kv": nn.Linear(6, 2 * shared * width),
        "out": nn.Linear(heads * width, d),
    }
    parts |= {"frequencies": torch.rand(width // 2), "slopes": torch.rand(heads)}
    if source in ("copied", "assigned"):
        parts |= {name: torch.randn(1, shared, CACHE, width) for name in ("keys", "values")}
    return Step(
        f"attention({heads}/{shared}x{width},{kind},{source},{is_fused=},{rope=})",
        run,
        **parts,
    ), d


def head(r, d):
    def masked_mean(s, x, more):
        seen = (torch.arange(x.shape[1]) < more["lengths"][:, None])[..., None]
        return s.f((x * seen).sum(1) / seen.sum(1))

    table = {
        "last": lambda s, x, _: s.f(x[:, -1]),
        "all-then-last": lambda s, x, _: s.f(x)[:, -1],
        "masked-mean": masked_mean,
        "at-length": lambda s, x, m: s.f(
            x[torch.arange(x.shape[0]), m["lengths"].clamp(max=x.shape[1]) - 1]
        ),
        "similarity": lambda s, x, _: s.f(x) @ s.f(x).mT,
        "score": lambda s, x, _: x @ s.f.weight[0],
        "query": lambda s, x, _: s.f.weight[:1] @ x.mT,
        "total": lambda s, x, _: s.f(x).square().mean(),
        "maximum": lambda s, x, _: s.f(x).amax(1),
    }
    return one_of(r, "head", table, f=nn.Linear(d, r.choice([1, 2, 10, 33]))), None


# Blocks on [batch, channels, height, width].


def convolution_2d(r, c):
    k, stride = (
        r.choice([(1, 1), (3, 3), (3, 3), (2, 2), (1, 5), (3, 1)]),
        r.choice([1, 1, 2, (2, 1), 3]),
    )
    dilation, groups = r.choice([1, 1, 2]), r.choice([1, 1, 1, c, 2 - c % 2])
    n = groups * r.choice([1, 2] if groups > 2 else [1, 4, 8, 9])
    f = nn.Conv2d(
        c,
        n,
        k,
        stride,
        [((x - 1) * dilation + 1) // 2 for x in k],
        dilation,
        groups,
        r.random() < 0.6,
    )
    table = {
        "plain": lambda s, x, _: s.f(x),
        "norm-relu": lambda s, x, _: s.norm(s.f(x)).relu(),
        "hardswish": lambda s, x, _: functional.hardswish(s.f(x)),
        "replicated": lambda s, x, _: s.f(functional.pad(x, (1, 1, 1, 1), "replicate")),
        "transposed": lambda s, x, _: s.t(x),
    }
    parts = {
        "f": f,
        "norm": nn.BatchNorm2d(n),
        "t": nn.ConvTranspose2d(c, n, k, stride, groups=groups),
    }
    return one_of(r, f"conv2d({n},k{k},s{stride},d{dilation},g{groups})", table, **parts), n


def on_images(r, c):
    def attend(s, x, _):
        y = x.flatten(2).mT
        return x + functional.scaled_dot_product_attention(
            s.f(y)[:, None], y[:, None, :64], y[:, None, :64]
        )[:, 0].mT.reshape(x.shape)

    table = {
        "max-pool": lambda s, x, _: functional.max_pool2d(x, 3, 2, 1),
        "max-pool-ceil": lambda s, x, _: functional.max_pool2d(x, 2, ceil_mode=True),
        "avg-pool": lambda s, x, _: functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False) - x,
        "avg-pool-ceil": lambda s, x, _: functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        "excite": lambda s, x, _: x * s.f(x.mean((2, 3))).sigmoid()[..., None, None],
        "nearest": lambda s, x, _: functional.interpolate(x, scale_factor=2),
        "skip": lambda s, x, _: (
            x + functional.interpolate(x[..., ::2, ::2], size=x.shape[2:], mode="bilinear")
        ),
        "group-norm": lambda s, x, _: functional.group_norm(x, 1, s.f.bias, s.f.bias, 0.1),
        "channels-last": lambda s, x, _: (
            s.f(functional.layer_norm(x.permute(0, 2, 3, 1), (c,), eps=0.1)).permute(0, 3, 1, 2) + x
        ),
        "residual": lambda s, x, _: x + s.conv(x.relu()),
        "dense": lambda s, x, _: torch.cat([x, s.conv(x)], 1)[:, 1::2],
        "crop": lambda s, x, _: functional.pad(s.conv(x), (2, 0, 0, 2))[..., 1:-1, 1:-1],
        "attend": attend,
    }
    return one_of(r, "image", table, f=nn.Linear(c, c), conv=nn.Conv2d(c, c, 3, padding=1)), c


def made_from(seed):
    """A model, the example's size of each dynamic dim, a maker of arguments, and their spec."""
    r = random.Random(seed)
    torch.manual_seed(seed)
    family, dtype = r.choice(["sequence"] * 3 + ["image"] * 2 + ["cache"]), DTYPES[seed % 4]
    first = d = r.choice([1, 3, 4, 8] if family == "image" else [4, 7, 8, 16, 24])
    blocks = (
        [convolution_2d, on_images]
        if family == "image"
        else [linear, linear, mlp, norm, rearrange, rearrange, convolution_1d, attention]
    )
    blocks = [r.choice(blocks) for _ in range(r.randint(2, 3))]
    cache = r.choice(["grown", "copied", "assigned"]) if family == "cache" else None
    if cache:
        blocks[0] = lambda r, d: attention(r, d, cache)
    steps = []
    for block in blocks + [head] * (family != "image" and r.random() < 0.6):
        step, d = block(r, d)
        steps.append(step)
    fixed = {
        "b": r.choice([1, 1, 2]),
        "t": r.choice([1, 1, 9, 16]),
        "p": 5,
        "w": r.choice([1, 8, 11]),
    }
    names = r.choice(["b", "t", "t", "bt", "bt"]).replace(
        "b", "" if cache in ("copied", "assigned") else "b"
    )
    fixed["b"] = 1 if cache in ("copied", "assigned") else fixed["b"]
    names += ("w" if r.random() < 0.7 else "") if family == "image" else "p"
    example = {name: {"b": 3, "t": 12, "p": 5, "w": 20}[name] for name in names}

    def arguments(sizes):
        b, t, p, w = (fixed | sizes).values()
        if family == "image":
            return torch.randn(b, first, t, w).to(dtype), {}
        more = {
            "memory": torch.randn(b, p, 6).to(dtype),
            "lengths": torch.randint(1, t + 1, (b,)),
            "start": torch.randint(0, 200, ()),
        }
        return torch.randn(b, t, first).to(dtype), more

    def axes(text):
        return {at: name for at, name in enumerate(text) if name in example}

    spec = (
        (axes("b.tw"), {})
        if family == "image"
        else (axes("bt"), {"memory": axes("bp"), "lengths": axes("b"), "start": None})
    )
    return Chain(steps).eval().requires_grad_(False).to(dtype), example, arguments, spec, fixed
