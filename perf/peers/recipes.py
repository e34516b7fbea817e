"""The two usual recipes, and one for a peer that has no centre crop."""

from torchvision import transforms

from threadloader.tools.bench import workload
from threadloader.tools.bench.workload import MEAN, SIZE, STD

RECIPES = workload.RECIPES | {"squash": f"Resize to {SIZE} x {SIZE}, normalise"}


class Workload(workload.Workload):
    def _transform(self):
        if self.recipe != "squash":
            return super()._transform()
        to_float = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
        return transforms.Compose([transforms.Resize((SIZE, SIZE)), *to_float])
