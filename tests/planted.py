"""`python -m tests.planted ...` is npupack with the fault that $PLANT names, in its workers too."""

import os

from pipeline import architecture as names
from pipeline.cli.main import main
from pipeline.graph.decoder import Decoder
from pipeline.source.layout import Layout


def norm_before_transposing(patch):
    """RmsNorm over [1, 32, heads, 32]: right on the host, wrong once compiled."""

    def project_heads(self, x, name, norm=None, scale=1):
        (flat,) = self.slices(x, name, 4096)
        heads = self.b.reshape(flat, 1, self.rows, flat.shape[1] // self.arch.head_dim, self.arch.head_dim)
        heads = self.b.transpose(self.norm(heads, norm, scale) if norm else heads, 0, 2, 1, 3)
        return [self.rotate(heads) if norm else heads]

    patch(Decoder, "project_heads", project_heads)


def reader_swaps_norms(patch):
    read = Layout.read

    def swapping(self):
        norms, (q, k) = read(self).norms, (names.in_layer(1, name) for name in (names.Q_NORM, names.K_NORM))
        norms[q], norms[k] = norms[k], norms[q]
        return self

    patch(Layout, "read", swapping)


if fault := os.environ.get("PLANT"):
    globals()[fault](setattr)
if __name__ == "__main__":
    main()
