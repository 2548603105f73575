"""The baseline of speed.py: each method as a plain loop, in the usual style of research code.

Pillow transforms make each view, the network runs in fp32 and the default layout, banks stay on the CPU, and labels and
accuracy take a pass each. It borrows the library's losses and labelling, and decodes an image once for all its views.
"""

import copy

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T

from sfda_lightning.functional import losses
from sfda_lightning.functional.clustering import class_centroids, nearest_centroid, nearest_neighbours
from sfda_lightning.functional.transport import initial_rows, transport_plan, vote_through_plan, whitened
from sfda_lightning.methods.optimisers import decay


class Photos(Dataset):
    def __init__(self, files, model, views):
        pixels = model.preprocessing
        size, resize = pixels.image_size, T.Resize((pixels.resize, pixels.resize))
        steps = {
            "test": [resize, T.CenterCrop(size)],
            "weak": [resize, T.RandomCrop(size), T.RandomHorizontalFlip()],
            "strong": [resize, T.RandomResizedCrop(size, (0.2, 1)), T.RandomHorizontalFlip(), T.RandAugment(2, 9)],
        }
        self.transforms = [T.Compose([*steps[v], T.ToTensor(), T.Normalize(pixels.mean, pixels.std)]) for v in views]
        self.files, self.labels = files, [model.classes.index(file.parent.name) for file in files]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB")
        return [transform(image) for transform in self.transforms], self.labels[index], index


class Loop:
    """Source training. Each method below changes the views, what is computed before an epoch, and the loss."""

    views = ("weak",)
    trains_head = True

    def __init__(self, model, files, batch_size, workers, device):
        model = copy.deepcopy(model).to(device, memory_format=torch.contiguous_format)
        self.network, self.head = nn.Sequential(model.encoder, model.bottleneck), model.head
        self.head.requires_grad_(self.trains_head)
        self.device, options = (
            device,
            {"batch_size": batch_size, "num_workers": workers, "pin_memory": device.type == "cuda"},
        )
        self.train_loader = DataLoader(Photos(files, model, self.views), shuffle=True, drop_last=True, **options)
        self.test_loader = DataLoader(Photos(files, model, ["test"]), **options)

    def fit(self, epochs):
        """Train, and return the last epoch's accuracy."""
        backbone, bottleneck = self.network
        groups = [{"params": backbone.parameters(), "lr": 1e-3}]
        groups.append({"params": [*bottleneck.parameters(), *self.head.parameters()], "lr": 1e-2})
        optimizer = torch.optim.SGD(groups, momentum=0.9, weight_decay=1e-3, nesterov=True)
        steps = epochs * len(self.train_loader)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: decay(step / steps))
        for epoch in range(epochs):
            self.refresh(epoch)
            self.network.train()
            for views, labels, indices in self.train_loader:
                self.progress, self.images = schedule.last_epoch / steps, torch.cat(views).to(self.device)
                features = self.network(self.images)
                loss = self.loss(features, self.head(features), labels.to(self.device), indices)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
            _, logits, labels = self.whole_target()
            accuracy = (logits.argmax(1) == labels).float().mean().item()
        return accuracy

    @torch.no_grad()
    def whole_target(self):
        self.network.eval()
        batches = []
        for (images,), labels, _ in self.test_loader:
            features = self.network(images.to(self.device))
            batches.append((features.cpu(), self.head(features).cpu(), labels))
        return [torch.cat(column) for column in zip(*batches, strict=True)]

    def refresh(self, epoch):
        """Runs before each epoch."""

    def loss(self, features, logits, labels, indices):
        return F.cross_entropy(logits, labels, label_smoothing=0.1)


class SHOT(Loop):
    trains_head = False

    def refresh(self, epoch):
        features, logits, _ = self.whole_target()
        features = F.pad(features, (0, 1), value=1)
        self.labels = nearest_centroid(features, class_centroids(features, logits.softmax(1)))

    def loss(self, features, logits, _, indices):
        labels = self.labels[indices].to(self.device)
        return losses.entropy(logits).mean() + losses.diversity(logits) + 0.3 * F.cross_entropy(logits, labels)


class AaD(Loop):
    trains_head = False

    def refresh(self, epoch):
        if epoch == 0:
            features, logits, _ = self.whole_target()
            self.features, self.scores = F.normalize(features), logits.softmax(1)

    def loss(self, features, logits, _, indices):
        probabilities = logits.softmax(1)
        self.features[indices], self.scores[indices] = (
            F.normalize(features).detach().cpu(),
            probabilities.detach().cpu(),
        )
        nearby = self.scores[nearest_neighbours(self.features, indices, 3)].to(self.device)
        dispersion = decay(self.progress, 2) * losses.dispersion(probabilities)
        return losses.attraction(probabilities, nearby).mean() + dispersion


class CRCo(Loop):
    """With the authors' weights and rates, which cost the same time as the library's."""

    views = ("weak", "strong", "strong")
    trains_head = False

    def refresh(self, epoch):
        features, logits, _ = self.whole_target()
        self.prototypes = class_centroids(features, logits.softmax(1)).to(self.device)
        if epoch == 0:
            self.teacher = copy.deepcopy(self.network).train()
            self.relationships = losses.class_relationships(self.head.weight)
            self.queues = [logits[:0].to(self.device)] * 2

    def loss(self, features, logits, _, indices):
        with torch.no_grad():
            for average, weight in zip(self.teacher.parameters(), self.network.parameters(), strict=True):
                average.mul_(0.99).add_(0.01 * weight)
            keys = self.head(self.teacher(self.images)).softmax(1).chunk(3)
        weak, queries = logits.chunk(3)[0], (logits.softmax(1) @ self.relationships).chunk(3)
        labels, confident = nearest_centroid(features.chunk(3)[0].detach(), self.prototypes), keys[0].amax(1) >= 0.95
        caco = sum(
            (F.cross_entropy(query / 0.07, labels, reduction="none") * confident).mean() for query in queries[1:]
        )
        pairs = [(1, 0), (1, 2), (0, 1)]
        idco = sum(losses.info_nce(queries[u], keys[v], self.queues[min(v, 1)], 0.14) for u, v in pairs)
        self.queues = [torch.cat([key, queue])[:512] for key, queue in zip(keys[:2], self.queues, strict=True)]
        return (losses.entropy(weak).mean() + losses.diversity(weak)) / 2 + caco / 2 + idco / 6


class EBPR(Loop):
    views = ("weak", "strong")
    trains_head = False

    def refresh(self, epoch):
        encoded = []
        with self.network[0].register_forward_hook(lambda _, __, output: encoded.append(output.cpu())):
            _, logits, _ = self.whole_target()
        encoded, probabilities, classes = F.normalize(torch.cat(encoded)), logits.softmax(1), logits.shape[1]
        features, everyone = whitened(encoded, encoded), torch.arange(len(logits))
        rows = initial_rows(features, probabilities, 6)
        plan = transport_plan(features, rows, torch.full((len(rows),), 1 / len(rows)), 0.06, 0.06)
        votes = vote_through_plan(probabilities, features, everyone, plan, torch.full((classes,), 1 / classes))
        self.votes = (self.votes + votes) / 2 if epoch else votes
        self.labels, energies = self.votes.argmax(1), (logits - logits.mean()).logsumexp(1)
        by_class = torch.stack([energies[self.labels == k].mean() for k in range(classes)])
        latest = torch.cat([energies.mean()[None], by_class.nan_to_num(float(energies.mean()))])
        self.energies = (self.energies + latest) / 2 if epoch else latest
        thresholds = 0.85 * self.energies[0] * self.energies[1:] / self.energies[1:].max()
        self.reliable = energies > thresholds[self.labels]

    def loss(self, features, logits, _, indices):
        labels, reliable = self.labels[indices].to(self.device), self.reliable[indices].to(self.device)
        cross_entropy = losses.masked_cross_entropy(logits, labels.repeat(2), reliable.repeat(2))
        contrast = losses.nt_xent(*logits.softmax(1).chunk(2), torch.ones_like(reliable), 0.2, cosine=False)
        return cross_entropy + 0.8 * contrast


LOOPS = {"source": Loop, "shot": SHOT, "aad": AaD, "crco": CRCo, "ebpr": EBPR}
