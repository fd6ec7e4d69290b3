"""Bonsai Image: the distilled klein, with a ternary or 1-bit transformer and a 4-bit encoder."""

from inferry.backends.torch.diffusion.families import klein


class Family(klein.Family):
    title = "Bonsai Image"

    @property
    def takes_guidance(self) -> bool:
        return False
