"""Simulated sequences that are reused from a pool, each time under one of the eight symmetries of a square."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.ssmt.batch import SSMTBatch, SSMTExample
from spikeline.learning.ssmt.simulated_dataset import MEAN_SEQUENCE_STEPS, SimulatedSSMTDataset
from spikeline.learning.training.sample_pool import PoolConfig, SamplePool


class PooledSSMTDataset:
    """Training batches from a `SamplePool` of sequences. The caller closes `pool`."""

    def __init__(self, dataset: SimulatedSSMTDataset, config: PoolConfig, *, with_features: bool = True) -> None:
        """Pool the sequences of `dataset`, which are simulated on the CPU and cached on `dataset.device`."""
        self._dataset, self._with_features = dataset, with_features
        self.pool = SamplePool(partial(_simulate_sequence, dataset.copy_to_device("cpu")), self._copy_to_device, config)
        self._iterators: list[Iterator[SSMTBatch]] = []
        self._next_step = -1

    def sample_batch(self, step: int) -> SSMTBatch:
        """Return the batch of `step`, which depends only on `step`, the dataset's seed and the pool's config."""
        self.pool.advance_window(self._estimate_draw_count(step))
        if step != self._next_step:
            self._iterators = [
                self._iter_batch_slot(batch_index, step) for batch_index in range(self._dataset.sampling.batch)
            ]
        self._next_step = step + 1
        return SSMTBatch.concatenate([next(iterator) for iterator in self._iterators])

    def _copy_to_device(self, examples: list[SSMTExample]) -> list[SSMTBatch]:
        return [
            SSMTBatch.from_examples([example], self._dataset.device, with_features=self._with_features)
            for example in examples
        ]

    def _estimate_draw_count(self, step: int) -> float:
        sampling = self._dataset.sampling
        return step * sampling.batch / (MEAN_SEQUENCE_STEPS if sampling.streams else 1)

    def _iter_batch_slot(self, batch_index: int, start_step: int) -> Iterator[SSMTBatch]:
        """Yield the example at `batch_index` for each step from `start_step` on."""
        dataset, sequence_start = self._dataset, 0
        while True:
            sampler = RandomSampler(*dataset.seed, batch_index, sequence_start, 1)
            sequence_index = self.pool.sample_index(sampler, self._estimate_draw_count(sequence_start))
            skipped_steps = max(0, start_step - sequence_start)
            sequence_start += dataset.plan_sequence(RandomSampler(*dataset.seed, sequence_index)).step_count
            if sequence_start > start_step:
                yield from map(
                    partial(flip_batch, flip_bits=sampler.sample_index(8)), self.pool[sequence_index][skipped_steps:]
                )


def flip_batch(batch: SSMTBatch, flip_bits: int) -> SSMTBatch:
    """Flip `batch` and its flow vectors. Bits 0, 1 and 2 of `flip_bits` flip x, flip y, and then transpose."""
    axes = [axis for bit, axis in ((1, -1), (2, -2)) if flip_bits & bit]

    def flip_planes(planes: Tensor) -> Tensor:
        planes = planes.flip(axes) if axes else planes
        return planes.mT if flip_bits & 4 else planes

    def flip_vectors(vectors: Tensor) -> Tensor:
        vectors = flip_planes(vectors).clone()
        for axis in axes:
            vectors[:, :, -1 - axis : -axis].neg_()
        return vectors.flip(2) if flip_bits & 4 else vectors

    assert batch.flows is not None
    scalar_features, velocity = batch.features[:, :, :-2], batch.features[:, :, -2:]
    return batch._replace(
        flows=flip_vectors(batch.flows),
        features=torch.cat([flip_planes(scalar_features), flip_vectors(velocity)], 2),
        **{name: flip_planes(getattr(batch, name)) for name in ("spikes", "rates", "static_means", "images")},
    )


def _simulate_sequence(dataset: SimulatedSSMTDataset, sequence_index: int) -> list[SSMTExample]:
    sampler = RandomSampler(*dataset.seed, sequence_index)
    return list(dataset.simulate_sequence(dataset.plan_sequence(sampler), sampler))
