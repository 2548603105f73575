import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sfda_lightning.functional.clustering import (
    class_centroids,
    known_by_entropy,
    nearest_centroid,
    nearest_neighbours,
)
from tests.functional import naive


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("classes", [None, [0, 2, 3]])
def test_centroids(seed, classes):
    features, logits = naive.blobs(40, 5, seed)
    p, mask = naive.softmax(logits), classes and torch.tensor([k in classes for k in range(5)])
    expected, found = naive.centroids(features, p, classes), class_centroids(features, p, mask)
    assert_close(found, torch.stack([naive.unit(expected[k]) if k in expected else 0 * found[k] for k in range(5)]))
    assert nearest_centroid(features, found).tolist() == [naive.nearest(feature, expected) for feature in features]


def test_centroids_correct_a_prediction_by_hand():
    features = torch.tensor([[1.0, 0], [5, 0], [2, 0], [0, 1], [0, 3]])
    p = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.4, 0.6], [0.1, 0.9], [0.1, 0.9]])
    assert_close(class_centroids(features, p, rounds=1), F.normalize(torch.tensor([[2.2, 0.2], [0.8, 1.8]])))
    assert_close(class_centroids(features, p), torch.eye(2))


def test_a_class_that_is_never_predicted_gets_no_image():
    features = torch.tensor([[1.0, 0], [1, 0], [0, 1]])
    p = torch.tensor([[1, 0], [1, 0], [0.6, 0.4]])  # the second class's mean is exactly the last image
    assert nearest_centroid(features, class_centroids(features, p)).tolist() == [0, 0, 0]


def test_a_class_without_a_centroid_loses_to_a_negative_cosine():
    assert nearest_centroid(torch.tensor([[-1.0, 0]]), torch.tensor([[0.0, 0], [1, 0]])).tolist() == [1]


@pytest.mark.parametrize("count", [1, 3, 50])
def test_neighbours(count):
    features, indices = F.normalize(naive.randn(20, 6)), [7, 0, 19, 3]
    found = nearest_neighbours(features, torch.tensor(indices), count)
    assert found.tolist() == [naive.neighbours(features, i, count) for i in indices]


def test_an_image_is_not_its_own_neighbour_but_its_duplicate_is():
    features = torch.tensor([[1.0, 0], [1, 0], [0, 1]])
    assert nearest_neighbours(features, torch.tensor([0, 1]), 1).tolist() == [[1], [0]]


def test_neighbours_of_neighbours():
    features, indices = F.normalize(naive.randn(20, 6)), [[1, 2], [5, 1]]
    expected = [[naive.neighbours(features, i, 3) for i in row] for row in indices]
    assert nearest_neighbours(features, torch.tensor(indices), 3).tolist() == expected


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("images", [2, 3, 40])
def test_the_known_images_are_the_best_split_of_the_entropies(seed, images):
    logits = naive.randn(images, 6, seed=seed) * naive.randn(images, 1, seed=seed + 10).exp()
    assert known_by_entropy(logits.float()).tolist() == naive.census(logits, "open")[0]


@pytest.mark.parametrize("images", [1, 5])
def test_images_of_one_entropy_are_all_known(images):
    assert known_by_entropy(torch.tensor([[2.0, 0, 1]]).repeat(images, 1)).tolist() == [True] * images
