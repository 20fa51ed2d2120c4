"""Two HiTANs written from the paper as other people might, sharing no code with ours, and the maps that import them."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, SELECTED = 16, 3


class ConvAttention(nn.Module):
    """On [batch, width, time], with 1×1 convolutions and the usual 1/√d."""

    def __init__(self):
        super().__init__()
        self.theta, self.phi, self.g, self.out = (nn.Conv1d(WIDTH, WIDTH, 1) for _ in range(4))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(4))

    def forward(self, asking, memory):
        layers, inputs = (self.theta, self.phi, self.g), (asking, memory, memory)
        q, k, v = (norm(layer(x).mT) for norm, layer, x in zip(self.norms, layers, inputs, strict=False))
        gathered = functional.scaled_dot_product_attention(q, k, v)
        return (asking + self.norms[3](self.out(gathered.mT).mT).mT).mean(2)


class JoinedCell(nn.Module):
    """Matrices on [x, h], the reset gate first, and an update gate that weighs the old state."""

    def __init__(self):
        super().__init__()
        self.gates, self.candidate = nn.Linear(2 * WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, h):
        reset, keep = self.gates(torch.cat([x, h], 1)).sigmoid().chunk(2, 1)
        candidate = self.candidate(torch.cat([x, reset * h], 1)).tanh()
        return candidate, keep * h + (1 - keep) * candidate


class SequentialNet(nn.Module):
    """Numbered layers, biases nearly everywhere, pixels from 0 to 255, and no size."""

    MAP = """
        labels = ["goiter", "adenoma", "PTC", "PTMC"]
        groups = ["malignant", "benign"]
        ignore = ["decoder"]
        without_bias = ["lgta.F"]

        [names]
        "features.{0,3,7,10,14,17}" = "backbone.conv{1,2,3,4,5,6}.conv"
        "features.{1,4,8,11,15,18}" = "backbone.conv{1,2,3,4,5,6}.norm"
        "embed.0" = "descriptor"
        "{coarse,fine}.{theta,phi,g,out}" = "{nlta,lgta}.attend.{U,V,P,H}.linear"
        "{coarse,fine}.norms.{0,1,2,3}" = "{nlta,lgta}.attend.{U,V,P,H}.norm"
        guide = "lgta.F"
        "cell.gates" = [["gru.Wr", "gru.Ur"], ["gru.Wz", "gru.Uz"]]
        "cell.candidate" = [["gru.Wo", "gru.Uo"]]
        "{fc2,fc4}" = "{group,label}_head"

        [conventions]
        pyramid_levels = [1, 2, 4]
        pyramid_order = "channel, level, bin"
        white = 255
        batch_norm_eps = 1e-2
        scaled_attention = true
        update_gate = "weighs old"
    """

    def __init__(self, cell=JoinedCell):
        super().__init__()
        layers, channels = [], 1
        for step in 8, 8, "pool", 16, 16, "pool", 32, 32:
            if step == "pool":
                layers.append(nn.MaxPool2d(2))
            else:
                layers += [nn.Conv2d(channels, step, 3, 1, 1), nn.BatchNorm2d(step, eps=1e-2), nn.ReLU()]
                channels = step
        self.features = nn.Sequential(*layers)
        self.decoder = nn.ConvTranspose2d(32, 1, 4, 4)
        self.embed = nn.Sequential(nn.Linear(672, WIDTH), nn.Dropout(0.1))
        self.coarse, self.fine, self.cell = ConvAttention(), ConvAttention(), cell()
        self.guide = nn.Linear(WIDTH, WIDTH, bias=False)
        self.fc2, self.fc4 = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 4)

    def forward(self, clips, sizes):
        maps = self.features(clips.float().reshape(-1, 1, *clips.shape[2:]))
        pyramid = torch.cat([functional.adaptive_max_pool2d(maps, n).flatten(2) for n in (1, 2, 4)], 2)
        frames = self.embed(pyramid.flatten(1)).view(len(clips), -1, WIDTH).mT
        first, h = self.cell(self.coarse(frames, frames), torch.zeros(len(clips), WIDTH))
        best = torch.einsum("bd,bdt->bt", self.guide(first), frames).topk(SELECTED).indices
        second, _ = self.cell(self.fine(frames.take_along_dim(best[:, None], 2), frames), h)
        return self.fc4(second), self.fc2(first)


class FusedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.ln = nn.ModuleDict({name: nn.LayerNorm(WIDTH) for name in "qkvo"})

    def forward(self, x):
        q, k, v = (self.ln[name](part) for name, part in zip("qkv", self.qkv(x).chunk(3, 2), strict=True))
        return x + self.ln["o"](self.proj(functional.scaled_dot_product_attention(q, k, v, scale=1)))


class FusedNet(nn.Module):
    """3D convolutions, channels last, the size joined to the pyramid, fused projections, and bare GRU matrices."""

    MAP = """
        labels = ["TR5", "TR3", "TR4", "TR2"]
        parents = ["biopsy", "watch", "biopsy", "watch"]
        groups = ["watch", "biopsy"]
        positive = "Biopsy"
        size_unit = "mm"

        [names]
        fc = [["descriptor", "size"]]
        "blocks.{0,1}.qkv" = ["{nlta,lgta}.attend.U.linear", "{nlta,lgta}.attend.V.linear",
                              "{nlta,lgta}.attend.P.linear"]
        "blocks.{0,1}.proj" = "{nlta,lgta}.attend.H.linear"
        "blocks.{0,1}.ln.{q,k,v,o}" = "{nlta,lgta}.attend.{U,V,P,H}.norm"
        F = "lgta.F.weight"
        W = ["gru.Wz.weight", "gru.Wr.weight", "gru.Wo.weight"]
        "U_{z,r,h}" = "gru.U{z,r,o}.weight"
        heads.0 = "group_head"
        heads.1 = "label_head"
        "convs.{0,1,2,3,4,5}" = "backbone.conv{1,2,3,4,5,6}.conv"
        "bns.{0,1,2,3,4,5}" = "backbone.conv{1,2,3,4,5,6}.norm"

        [conventions]
        pyramid_order = "level, bin, channel"
        bare_matrices = "x @ W"
    """

    def __init__(self):
        super().__init__()
        shapes = (1, 8), (8, 8), (8, 16), (16, 16), (16, 32), (32, 32)
        self.convs = nn.ModuleList(nn.Conv3d(*shape, (1, 3, 3), padding="same", bias=False) for shape in shapes)
        self.bns = nn.ModuleList(nn.BatchNorm3d(outputs) for _, outputs in shapes)
        self.fc = nn.Linear(672 + 2, WIDTH)
        self.blocks = nn.ModuleList([FusedAttention(), FusedAttention()])
        self.F, self.U_z, self.U_r, self.U_h = (nn.Parameter(torch.randn(WIDTH, WIDTH) / 4) for _ in range(4))
        self.W = nn.Parameter(torch.randn(WIDTH, 3 * WIDTH) / 4)
        self.heads = nn.ModuleList([nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 4)])

    def step(self, x, h):
        z, r, o = (x @ self.W).chunk(3, 1)
        o = torch.tanh(o + (torch.sigmoid(r + h @ self.U_r) * h) @ self.U_h)
        return o, torch.lerp(h, o, torch.sigmoid(z + h @ self.U_z))

    def forward(self, clips, sizes):
        x, time = clips[:, None] / 255, clips.shape[1]
        for index, (conv, bn) in enumerate(zip(self.convs, self.bns, strict=True)):
            x = bn(conv(x)).relu()
            x = functional.max_pool3d(x, (1, 2, 2)) if index in (1, 3) else x
        bins = [functional.adaptive_max_pool3d(x, (time, n, n)).movedim(1, -1).flatten(2) for n in (4, 2, 1)]
        frames = self.fc(torch.cat([*bins, sizes[:, None].expand(-1, time, -1)], 2))
        first, h = self.step(self.blocks[0](frames).mean(1), torch.zeros(len(clips), WIDTH))
        best = (frames @ (first @ self.F)[..., None]).topk(SELECTED, 1).indices
        second, _ = self.step(self.blocks[1](frames).take_along_dim(best, 1).mean(1), h)
        return self.heads[1](second), self.heads[0](first)


def as_if_trained(network, clips, sizes):
    """With the statistics of `clips`, and no gain or shift left at its first value."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d | nn.LayerNorm):
            module.momentum = 1.0
            nn.init.normal_(module.weight, 0.7, 0.5)
            nn.init.normal_(module.bias, 0, 0.3)
    network.requires_grad_(False)(torch.from_numpy(clips), torch.from_numpy(sizes))
    return network.eval()
